import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import torchconv
from tests.quantized.reference import EVERYTHING, FLOAT8, INT8, assert_right, draw
from tests.reference import Case
from torchconv.quantized import conv

CASE = Case((2, 16, 6, 6), (16, 16, 3, 3), padding=1)
PASS = torch.ops.torchconv.run_quantized_pass.default


@pytest.fixture(autouse=True)
def fresh_and_untimed():
    torch.compiler.reset()
    torchconv.set_options(search="heuristic")


def pass_arguments(call, **changes):
    tensors = ("input", "weight", "scale", "bias", "residual_scale", "out_scale", "residual")
    spec = {
        "direction": "forward",
        "transposed": False,
        "result_shape": (2, 16, 6, 6),
        "result_layout": "nhwc",
        "stride": (1, 1),
        "padding": (1, 1),
        "dilation": (1, 1),
        "groups": 1,
        "activation": "relu",
        "slope": 0.0,
        "options": "",
    }
    named = {name: call.get(name) for name in (*tensors, "out_dtype")} | spec | changes
    return tuple(named.values())


@pytest.mark.parametrize("dtype", [INT8, FLOAT8], ids=["int8", "float8"])
def test_one_graph_serves_any_batch(dtype, device):
    def layer(call):
        return torchconv.quantized.conv(**call, padding=1, out_scale=0.5, out_dtype=dtype)

    backend = "inductor" if device.type == "cuda" else "aot_eager"
    compiled = torch.compile(layer, fullgraph=True, backend=backend)
    for batch in (2, 3):
        drawn = draw(
            Case((batch, 16, 6, 6), CASE.weight, padding=1), dtype, device, terms=EVERYTHING
        )
        call = {name: drawn[name] for name in ("input", "weight", *EVERYTHING[:-1])}
        for name in ("input", "residual"):
            torch._dynamo.mark_dynamic(call[name], 0)
        stance = torch.compiler.set_stance("default" if batch == 2 else "fail_on_recompile")
        with stance, torchconv.record() as calls:
            result = compiled(call)
        assert len(calls) == 1 and result.stride() == layer(call).stride()
        assert_right(result, call | {"padding": 1, "out_scale": 0.5, "out_dtype": dtype})


def test_a_number_may_change_between_compiled_calls():
    call = draw(CASE, INT8, terms=())
    compiled = torch.compile(
        lambda scale: conv(**call, scale=scale), backend="aot_eager", fullgraph=True
    )
    for scale in (0.5, 0.25, 2.0):
        assert_right(compiled(scale), call | {"scale": scale})


def test_a_compiled_call_refuses_a_gradient():
    call = draw(CASE, INT8, terms=EVERYTHING)
    call["bias"].requires_grad_()
    with pytest.raises(RuntimeError, match="bias requires a gradient"):
        torch.compile(lambda: conv(**call), backend="aot_eager")()


def test_an_exported_program_holds_the_operator():
    call = draw(CASE, INT8, terms=EVERYTHING) | {"out_scale": 0.5}

    class Layer(torch.nn.Module):
        def forward(self, input):
            return conv(**call | {"input": input})

    program = torch.export.export(Layer(), (call["input"],)).run_decompositions()
    assert PASS in {node.target for node in program.graph.nodes}
    assert_right(program.module()(call["input"]), call)


def test_the_flop_counter_counts_it():
    with FlopCounterMode(display=False) as counter:
        conv(**draw(CASE, INT8))
    assert counter.get_flop_counts()["Global"][PASS.overloadpacket] == 2 * (2 * 16 * 36) * (16 * 9)


def test_the_operator_is_registered_rightly():
    torch.library.opcheck(PASS, pass_arguments(draw(CASE, INT8, terms=EVERYTHING, out_dtype=INT8)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"result_shape": (2, 16, 7, 7)}, "do not fit"),
        ({"scale": torch.ones(8)}, "scale has shape"),
        ({"weight": torch.ones(CASE.weight)}, "weight has dtype"),
        ({"direction": "grad_input"}, "no grad_input pass"),
    ],
)
def test_the_operator_checks_what_kernels_cannot(change, message):
    with pytest.raises(RuntimeError, match=message):
        PASS(*pass_arguments(draw(CASE, INT8), **change))
