from unittest import mock

import pytest
import torch

import torchconv
from tests.kernels.offline import problem_on_gpu
from tests.reference import Case
from torchconv.backends.cudnn import errata, graph
from torchconv.backends.protocol import Effort
from torchconv.errors import Refusal
from torchconv.jit import extension, target
from torchconv.policy import Policy, TorchFlags
from torchconv.problem import Geometry

USUAL = errata.Setting(91900, 130100, 90, "forward", 2, 4, fused=False, deterministic=False)
SM_120 = {"capability": 120, "cudnn": 92400}


@pytest.mark.parametrize(
    ("changes", "banned"),
    [
        ({}, []),
        ({"rank": 3}, []),
        ({"rank": 3, "cudnn": 90800}, [23]),
        ({"rank": 3, "cudnn": 91500}, []),
        ({"rank": 3, "direction": "grad_input", "cudnn": 99900}, [23]),
        ({"rank": 3, "direction": "grad_input", "fused": True}, []),
        ({"rank": 3, "direction": "grad_weight"}, []),
        ({"direction": "grad_input"}, []),
        (SM_120, [58]),
        (SM_120 | {"direction": "grad_input"}, [63]),
        (SM_120 | {"direction": "grad_weight", "cudnn": 92300}, [63]),
        (SM_120 | {"cudnn": 92200}, []),
        (SM_120 | {"cublas": 130601}, []),
        (SM_120 | {"capability": 100}, []),
        ({"cudnn": 92301}, []),
        ({"cudnn": 92301, "deterministic": True}, [5]),
        ({"cudnn": 92400, "deterministic": True}, []),
    ],
)
def test_what_pytorch_bans(changes, banned):
    assert [n for n in range(100) if errata.ban(n, USUAL._replace(**changes))] == banned


def test_our_own_tables_hold_for_the_version_that_they_were_seen_on():
    versions = (91800, 91900, 91901, 92400)
    half = USUAL._replace(direction="grad_weight", operand_bytes=2)
    banned = [bool(errata.ban(62, half._replace(cudnn=v))) for v in versions]
    assert banned == [False, True, True, False]
    listed = [errata.is_unnoted_transform(4, USUAL._replace(cudnn=v)) for v in versions]
    assert listed == [False, True, True, False]


def test_a_banned_engine_is_never_built_though_cudnn_suggests_it_first(monkeypatch):
    module = mock.Mock(LibraryError=OSError)
    module.cudnn_version.return_value, module.cublas_version.return_value = 92400, 130100
    module.Graph().suggest.return_value = [(23, {}), (7, {})]
    notes = "compiles down_converts reduced_precision_reduction fft winograd nondeterministic"
    module.Graph().notes.return_value = mock.Mock(**dict.fromkeys(notes.split(), False))
    monkeypatch.setattr(extension, "load", lambda: module)
    monkeypatch.setattr(target, "of", lambda _: mock.Mock(capability=90))
    geometry = Geometry((1, 8, 4, 4, 4), (8, 8, 3, 3, 3), (1,) * 3, (1,) * 3, (1,) * 3, 1)
    problem = problem_on_gpu(geometry, "grad_input", torch.float16, "nhwc")
    policy = Policy.resolve({"layout": "nhwc"}, problem, TorchFlags.read())
    banned, other = graph.candidates(problem, policy, Effort.QUICK)
    assert (banned.effort, other.effort) == (Effort.EXHAUSTIVE, Effort.HEURISTIC)
    with pytest.raises(Refusal, match="PyTorch bans it"):
        banned.build()
    pytorchs = graph.Graph(problem, policy, "nhwc", fused=False).pytorchs_on_tensor_cores()
    assert pytorchs.name == other.name == "cudnn:eng7"


@pytest.mark.gpu
def test_a_pin_does_not_lift_a_ban():
    case = Case((2, 16, 5, 6, 7), (16, 16, 3, 3, 3), padding=1)
    tensors, pin = case.tensors("cuda", torch.float16), {"grad_input": "cudnn:eng23"}
    with pytest.raises(torchconv.UnsupportedError, match="PyTorch bans it"):
        case.run(torchconv, "grad_input", tensors, algorithm=pin)
