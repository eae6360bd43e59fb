"""Emulated replay beside the same step run eagerly on plain CPU tensors, outside the emulator."""

import statistics
import time

import torch
import transformers
from torch import nn

import targets
from graph_test_harness import emulate_cuda

TARGET = 1.5
ROUNDS = 15
SECONDS_PER_ROUND = 0.05


def mlp_inference(device, width=64, batch=8):
    layers = [layer for _ in range(4) for layer in (nn.Linear(width, width), nn.ReLU())]
    model, x = nn.Sequential(*layers).to(device), torch.randn(batch, width).to(device)
    return torch.no_grad()(lambda: model(x))


def wide_mlp_inference(device):
    return mlp_inference(device, width=512, batch=256)


def transformer_training(device):
    layer = nn.TransformerEncoderLayer(128, 4, 512, dropout=0.1, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2).to(device), torch.randn(8, 32, 128).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, capturable=device == "cuda")

    def step():
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    return step


def llama_decoding(device):
    config = transformers.LlamaConfig(
        vocab_size=1024,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=4,
        num_attention_heads=4,
    )
    model = transformers.LlamaForCausalLM(config).eval().to(device)
    cache = transformers.StaticCache(config, max_cache_len=64)
    token = torch.ones(1, 1, dtype=torch.long, device=device)

    @torch.no_grad()
    def step():
        logits = model(token, None, token, cache).logits
        cache.reset()  # so that any number of steps fits
        return logits

    return step


def cpu_seconds(step, calls):
    start = time.process_time()
    for _ in range(calls):
        step()
    return (time.process_time() - start) / calls


def compare(build):
    eager = build("cpu")
    with emulate_cuda():
        step, graph = build("cuda"), torch.cuda.CUDAGraph()
        step()
        with torch.cuda.graph(graph):
            step()
    eager()
    calls = max(3, round(SECONDS_PER_ROUND / cpu_seconds(eager, 3)))
    eager_s, replay_s = [], []
    for _ in range(ROUNDS):
        eager_s.append(cpu_seconds(eager, calls))
        with emulate_cuda():
            replay_s.append(cpu_seconds(graph.replay, calls))
    eager_us, replay_us = (statistics.median(times) * 1e6 for times in (eager_s, replay_s))
    targets.report(
        f"emulated replay, {build.__name__.replace('_', ' ')}",
        measured=f"{replay_us / eager_us:.2f}x eager ({replay_us:,.0f} us against {eager_us:,.0f})",
        target=f"at most {TARGET}x",
        met=replay_us <= TARGET * eager_us,
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    for workload in mlp_inference, wide_mlp_inference, transformer_training, llama_decoding:
        compare(workload)
