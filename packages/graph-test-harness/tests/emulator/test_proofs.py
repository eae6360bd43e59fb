"""Real models give the same bits from a replay as from eager code.

The reference is plain CPU code outside the emulator, so a fault that the emulator's eager
and captured paths shared would still show.
"""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from graph_test_harness import ReplayError, check_graph, count_graphs, emulate_cuda

STEPS = 4


def mlp():
    return nn.Sequential(
        nn.Linear(8, 16), nn.BatchNorm1d(16), nn.GELU(), nn.Dropout(0.3), nn.Linear(16, 4)
    )


def convnet():
    return nn.Sequential(
        nn.Unflatten(1, (2, 2, 2)),
        nn.Conv2d(2, 6, 3, padding=1),
        nn.GroupNorm(2, 6),
        nn.Dropout2d(0.2),
        nn.MaxPool2d(2),
        nn.Flatten(),
    )


def transformer():
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.1, batch_first=True)
    return nn.Sequential(nn.Unflatten(1, (2, 4)), layer, nn.Flatten())


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 4, batch_first=True)

    def forward(self, x):
        return self.lstm(x.view(-1, 2, 4))[0][:, -1]


def fused_adamw(parameters, on_device):
    return torch.optim.AdamW(parameters, lr=0.01, fused=True, capturable=on_device)


def sgd(parameters, on_device):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9)


def train(device, capture=None, *, model=mlp, optimizer=fused_adamw, amp=False, ddp=False):
    """The losses and the final state, as lists of numbers."""
    warmup = 11 if ddp else 2
    torch.manual_seed(0)
    module = model().to(device)
    wrapped = module
    if ddp:
        wrapped = DistributedDataParallel(module, device_ids=None if device == "cpu" else [device])
        torch.manual_seed(1 + dist.get_rank())
    stepper = optimizer(module.parameters(), device != "cpu")
    x, y = torch.randn(6, 8).to(device), torch.randint(4, (6,)).to(device)

    def step():
        stepper.zero_grad()
        with torch.autocast(x.device.type, torch.bfloat16, enabled=amp, cache_enabled=False):
            logits = wrapped(x)
        loss = nn.functional.cross_entropy(logits.float(), y)
        loss.backward()
        stepper.step()
        return loss.detach()

    if capture:
        graph, loss = capture(step, warmup=warmup)
    else:
        for _ in range(warmup):
            step()
    losses = []
    for _ in range(STEPS):
        x.copy_(torch.randn(6, 8))
        if capture:
            graph.replay()
        losses.append((loss if capture else step()).item())
    assert len(set(losses)) == STEPS
    return losses, [tensor.tolist() for tensor in module.state_dict().values()]


@pytest.mark.parametrize(
    "options",
    [{}, {"optimizer": sgd}, {"amp": True}, {"model": convnet}, {"model": Recurrent}],
    ids=["adamw-dropout", "sgd", "bf16-autocast", "convnet", "lstm"],
)
def test_training_equals_plain_cpu_training(options, capture):
    expected = train("cpu", **options)
    with emulate_cuda():
        assert train("cuda", capture, **options) == expected


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("model", [mlp, transformer])
def test_training_with_capturable_adamw_equals_eager(model, foreach, capture, cuda):
    # torch refuses capturable=True on the CPU, so here the reference is eager under emulation.
    def adamw(parameters, _):
        return torch.optim.AdamW(parameters, lr=0.01, capturable=True, foreach=foreach)

    options = {"model": model, "optimizer": adamw}
    assert train("cuda", capture, **options) == train("cuda", **options)


@pytest.mark.ranks(2, backend="gloo", timeout=120)
def test_ddp_training_equals_plain_cpu_training(rank, capture):
    expected = train("cpu", ddp=True)
    with emulate_cuda(), count_graphs() as graphs:
        torch.cuda.set_device(rank)
        losses, weights = train(f"cuda:{rank}", capture, ddp=True)
    assert (losses, weights) == expected
    graphs.expect(captures=1, replays=STEPS)
    gathered = [None, None]
    dist.all_gather_object(gathered, (losses, weights[0]))
    assert gathered[0][0] != gathered[1][0], "the ranks saw different batches"
    assert gathered[0][1] == gathered[1][1], "and still hold the same weights"


def test_graphed_callables_equal_eager(cuda):
    torch.manual_seed(0)
    eager = [nn.Sequential(nn.Linear(4, 4), nn.Tanh()).cuda() for _ in range(2)]
    samples = tuple((torch.zeros(3, 4, device="cuda", requires_grad=True),) for _ in eager)
    graphed = torch.cuda.make_graphed_callables(tuple(copy.deepcopy(eager)), samples)
    for x in torch.randn(3, 3, 4, device="cuda"):
        results = []
        for first, second in (eager, graphed):
            given = x.clone().requires_grad_()
            loss = second(first(given)).square().sum()
            gradients = torch.autograd.grad(loss, [given, *first.parameters()])
            results.append([value.tolist() for value in (loss, *gradients)])
        assert results[0] == results[1]


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")


def tiny_llama(transformers, device):
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config).eval().to(device)


def decoder(model, cache):
    """Reads a prompt, and gives a function that decodes one token in place."""
    prompt = torch.tensor([[3, 14, 15, 9]], device=model.device)
    token = model(prompt, None, None, cache).logits[:, -1:].argmax(-1)
    position = torch.full_like(token, prompt.shape[1])

    def decode():
        logits = model(token, None, position, cache).logits  # the keyword for the cache varies
        token.copy_(logits.argmax(-1))
        position.add_(1)
        return logits

    return decode


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_llama_with_a_static_cache_equals_plain_cpu_decoding(transformers, mode, capture):
    logits = {}
    for device in ("cpu", "cuda"):
        with emulate_cuda() if device == "cuda" else contextlib.nullcontext(), mode():
            model = tiny_llama(transformers, device)
            decode = decoder(model, transformers.StaticCache(model.config, max_cache_len=16))
            if device == "cpu":
                logits[device] = [decode().tolist() for _ in range(12)]
            else:
                graph, out = capture(decode)
                logits[device] = [(graph.replay(), out.tolist())[1] for _ in range(12)]
    assert logits["cuda"] == logits["cpu"]
    assert logits["cpu"][0] != logits["cpu"][1]


def test_llama_generates_the_same_tokens_under_emulation(transformers):
    def generate(device):
        prompt = torch.tensor([[3, 14]], device=device)
        options = {"max_new_tokens": 6, "do_sample": True, "cache_implementation": "static"}
        return tiny_llama(transformers, device).generate(prompt, **options).tolist()

    expected = generate("cpu")
    with emulate_cuda():
        assert generate("cuda") == expected


@torch.no_grad()
def test_llama_with_a_dynamic_cache_is_caught(transformers, capture, emulated):
    model = tiny_llama(transformers, "cuda")
    decode = decoder(model, transformers.DynamicCache())
    graph, _ = capture(decode)
    with pytest.raises(ReplayError, match=r"(?s)freed.*cache_utils.py.*called from .*test_proofs"):
        graph.replay()
    decode = decoder(model, transformers.DynamicCache())
    with pytest.raises(AssertionError, match="a rebound tensor"):
        check_graph(decode, (), ())
