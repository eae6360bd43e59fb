"""check_graph passes sound functions, and names why another differs from eager.

With the `device` fixture on the CPU, these are plain CPU programs with no emulate_cuda() in sight.
"""

import collections
import dataclasses
import itertools

import pytest
import torch
from torch import nn

from graph_test_harness import CaptureError, GraphWarning, check_graph, count_graphs


@pytest.fixture
def inputs(device):
    torch.manual_seed(0)
    return [(torch.randn(4, 3, device=device),) for _ in range(3)]


def test_a_model_passes_with_one_capture_and_a_replay_for_each_other_set(device, inputs):
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout()).to(device)
    given, was_available = [x.tolist() for (x,) in inputs], torch.cuda.is_available()
    with count_graphs() as graphs:
        check_graph(lambda x: {"y": model(x.mul_(2)), "rows": len(x)}, *inputs)
    graphs.expect(captures=1, replays=2)
    assert [x.tolist() for (x,) in inputs] == given
    assert model[1].num_batches_tracked.item() == 3  # one warm-up and two eager calls
    assert torch.cuda.is_available() == was_available


def training_step(device, schedule):
    model = nn.Linear(3, 1).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), capturable=True)

    def step(x):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.param_groups[0]["lr"] = next(schedule)
        optimizer.step()

    return step


def test_a_training_step_passes(device, inputs):
    assert check_graph(training_step(device, itertools.repeat(1e-3)), *inputs) is None


def test_a_frozen_learning_rate_is_found_in_the_weights_however_small(device, inputs):
    step = training_step(device, itertools.count(1e-3, 1e-6))
    with pytest.raises(AssertionError, match=r"(?s)frozen Python value.*optimizer\.step.*state"):
        check_graph(step, *inputs)


def test_frozen_value_is_reported_with_both_values_and_the_failing_set(inputs):
    scales = iter([2.0, 2.0, 2.0, 5.0])
    with pytest.raises(AssertionError) as caught:
        check_graph(lambda x: x * next(scales), *inputs)
    assert str(caught.value).splitlines()[:2] == [
        "the replay of input_sets[2] differs from eager",
        "cause: a frozen Python value: aten.mul was captured with 2.0, and now gets 5.0",
    ]


def slice_bound(x, step):
    return x[step : step + 1] + 0


def host_scalar(x, step):
    return x * torch.tensor(float(step))


def returned_number(x, step):
    return x + 1, step


def extra_work(x, step):
    return x.neg().abs() if step % 2 else x.neg()


def same_operator_on_two_lines(x, step):
    if step % 2:
        return x * 2
    return x * 3


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (slice_bound, "cause: a frozen Python value: aten.slice"),
        (host_scalar, "cause: a frozen Python value: aten.mul was captured with 1.0"),
        (returned_number, r"cause: a frozen Python value: result\[1\]"),
        (extra_work, "cause: a branch: the capture ran aten.abs where eager runs nothing"),
        (same_operator_on_two_lines, "cause: a branch"),
    ],
)
def test_cause_is_named(function, cause, inputs):
    steps = itertools.count()
    with pytest.raises(AssertionError, match=cause) as caught:
        check_graph(lambda x: function(x, next(steps)), *inputs)
    assert str(caught.value).count("cause:") == 1


def test_rebound_tensor_is_named(device, inputs):
    weights = (torch.full((3,), float(step), device=device) for step in range(9))
    weights = iter(list(weights))
    with pytest.raises(AssertionError, match=r"(?s)a rebound tensor: aten.mul.*next\(weights\)"):
        check_graph(lambda x: x * next(weights), *inputs)


def test_keeping_the_last_input_is_a_rebound_tensor(inputs):
    last = [inputs[0][0]]

    def change(x):
        difference, last[0] = x - last[0], x
        return difference

    with pytest.raises(AssertionError, match="a rebound tensor"):
        check_graph(change, *inputs)


def test_a_frozen_value_that_these_inputs_hide_is_a_warning(inputs):
    limits = itertools.count(100)
    with pytest.warns(GraphWarning, match="frozen Python value: aten.clamp.*changed nothing"):
        check_graph(lambda x: x.clamp(max=next(limits)), *inputs)


def test_gradients_of_the_inputs_are_compared(inputs):
    scales, leaves = itertools.count(), [(x.requires_grad_(),) for (x,) in inputs]
    check_graph(lambda x: (x * x).sum().backward(), *leaves)
    with pytest.raises(AssertionError, match="the gradient of input 0"):
        check_graph(lambda x: (x * next(scales)).sum().backward(), *leaves)


def test_tolerance_covers_a_capture_path_that_rounds_differently(inputs):
    def step(x):
        return x / 3 * 3 + 1e-7 if torch.cuda.is_current_stream_capturing() else x.clone()

    check_graph(step, *inputs)
    with pytest.raises(AssertionError, match="a branch"):
        check_graph(step, *inputs, rtol=0, atol=0)


def test_own_generator_is_registered_and_rewound(device, inputs):
    generator = torch.Generator(device)

    def noisy(x):
        return x + torch.rand(3, device=device, generator=generator)

    assert check_graph(noisy, *inputs) is None


def test_inference_mode(device, inputs):
    with torch.inference_mode():
        total = torch.zeros(3, device=device)
    check_graph(torch.inference_mode()(lambda x: total.add_(x[0])), *inputs, warmup=0)
    assert total.tolist() == (inputs[1][0][0] + inputs[2][0][0]).tolist()


@dataclasses.dataclass
class Output:
    logits: object


@dataclasses.dataclass(slots=True)
class SlottedOutput:
    logits: object


@pytest.mark.parametrize(
    ("wrap", "name"),
    [
        (Output, r"result\.logits"),
        (SlottedOutput, r"result\.logits"),
        (lambda y: collections.deque([y]), r"result\[0\]"),
        (lambda y: {"y": y}.values(), r"result\[0\]"),
    ],
)
def test_a_result_object_is_looked_into(wrap, name, inputs):
    check_graph(lambda x: wrap(x * 2), *inputs)
    steps = itertools.count()
    with pytest.raises(AssertionError, match=f"first difference: {name}"):
        check_graph(lambda x: wrap(x * next(steps)), *inputs)


def test_a_function_whose_body_does_not_run_is_refused(inputs):
    def stream(x):
        yield x * x.sum().item()

    async def serve(x):
        return x * x.sum().item()

    for function in (stream, serve):
        with pytest.raises(TypeError, match="so its body did not run"):
            check_graph(function, *inputs)


def test_new_gradients_of_parameters_are_compared(device, inputs):
    model = nn.Linear(3, 1).to(device)

    def backward(x, scale):
        model.zero_grad()
        (model(x).sum() * scale).backward()

    check_graph(lambda x: backward(x, 2), *inputs)
    scales = itertools.count(1)
    with pytest.raises(AssertionError, match=r"(?s)frozen Python value.*the gradient of"):
        check_graph(lambda x: backward(x, next(scales)), *inputs)


def test_state_that_only_the_eager_path_changes_is_compared(device, inputs):
    average, steps = torch.zeros(4, 3, device=device), itertools.count()

    def step(x):
        if next(steps) % 2 == 0:
            average.lerp_(x, 0.5)
        return x + 1

    with pytest.raises(AssertionError, match=r"(?s)a branch.*only eager uses"):
        check_graph(step, *inputs)


@pytest.mark.parametrize(
    "function", [lambda x: x * x.max().item(), lambda x: x.cpu(), lambda x: x + torch.arange(3)]
)
def test_capture_errors_come_through(function, emulated):
    with pytest.raises(CaptureError):
        check_graph(function, (torch.ones(3),), (torch.ones(3),))


def test_dropped_host_work_is_named(emulated):
    seen = torch.zeros(2)
    with (
        pytest.raises(AssertionError, match="cause: host work"),
        pytest.warns(GraphWarning, match="host tensor"),
    ):
        check_graph(lambda x: (seen.add_(1), x + 1)[1], (torch.ones(1),), (torch.ones(1),))


@pytest.mark.parametrize(
    ("input_sets", "options", "error", "words"),
    [
        ([(torch.ones(1),)], {}, ValueError, "at least two"),
        ([torch.ones(1), torch.ones(1)], {}, TypeError, r"input_sets\[0\] must be a tuple"),
        ([(torch.ones(1),), (1.0,)], {}, TypeError, r"input_sets\[1\] must be a tuple"),
        ([(torch.ones(1),), (torch.ones(2),)], {}, ValueError, r"\[2\].*\[1\].*pad"),
        ([(torch.ones(1),), (torch.ones(1).int(),)], {}, ValueError, "int32"),
        ([(), ()], {"rtol": 0.1}, ValueError, "both rtol and atol"),
        ([(), ()], {"warmup": -1}, ValueError, "warmup"),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(input_sets, options, error, words):
    with pytest.raises(error, match=words):
        check_graph(pytest.fail, *input_sets, **options)
