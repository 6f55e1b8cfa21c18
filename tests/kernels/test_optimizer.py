import pytest
import torch
from oracles import DEVICE, randn

from seqrec.kernels.optimizer.args import AdamWState, Hyperparameters
from seqrec.kernels.optimizer.ops import apply_adamw, apply_row_update

pytestmark = pytest.mark.usefixtures("poisoned_buffers")
SHAPES = [(70, 33), (1,), (1024,), (0, 4), (3, 1000), ()]


@pytest.mark.parametrize("beta2, average_decay", [(0.98, 0.9), (0.999, 0.3), (0.0, 0.0)])
def test_adamw_matches_torch_in_float64(beta2, average_decay, backend, copy_dtype=torch.float16):
    """The second parameter misses one step, so its bias corrections differ from the others'."""
    parameters = [randn(*shape) for shape in SHAPES]
    references = [x.double() for x in parameters]
    groups = [
        {"params": [x for x in references if (x.dim() > 1) == decays], "weight_decay": 0.5 * decays}
        for decays in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, 0.1, (0.9, beta2))
    averages = [torch.zeros_like(x) for x in references]
    state = AdamWState(parameters, copy_dtype)
    for step in range(3):
        for index, (parameter, reference) in enumerate(zip(parameters, references, strict=True)):
            parameter.grad = None if (step, index) == (1, 1) else randn(*parameter.shape, scale=10.0**-index)
            reference.grad = None if parameter.grad is None else parameter.grad.double()
        apply_adamw(state, Hyperparameters(0.1, beta2, 0.5), average_decay)
        optimizer.step()
        torch._foreach_lerp_(averages, references, 1 - average_decay)
    for actual, expected in ((parameters, references), (state.averages, averages)):
        torch.testing.assert_close(actual, [x.float() for x in expected], rtol=1e-5, atol=2e-6)
    assert [int(x) for x in state.steps] == [3, 2, 3, 3, 3, 3]
    torch.testing.assert_close(state.copies, [x.to(copy_dtype) for x in parameters], rtol=0, atol=0)


def test_adamw_resumes_from_its_views(backend):
    """A saved state holds one step count per parameter, where the kernel reads one per block."""
    parameter = randn(3, 1000)
    grads = [randn(3, 1000) for _ in range(3)]
    state = AdamWState([parameter], None)
    hyperparameters = Hyperparameters(0.1, 0.98, 0.0)
    for grad in grads[:2]:
        parameter.grad = grad
        apply_adamw(state, hyperparameters, 0.9)
    resumed = AdamWState([parameter.clone()], None)
    for name in ("means", "squares", "steps"):
        getattr(resumed, name)[0].copy_(getattr(state, name)[0])
    resumed.synchronize()
    for current in (state, resumed):
        current.parameters[0].grad = grads[2]
        apply_adamw(current, hyperparameters, 0.9)
    assert torch.equal(resumed.parameters[0], parameter)


@pytest.mark.parametrize("layout", ["many", "transposed", "float64"])
def test_adamw_updates_every_parameter(layout, backend):
    """Too many for one launch, or layouts that the kernel lacks. A first step moves by the learning rate."""
    parameters = [randn(2, 3) for _ in range(100 if layout == "many" else 2)]
    parameters[-1] = {"many": parameters[-1], "transposed": randn(3, 2).T, "float64": randn(2, 3).double()}[layout]
    for parameter in parameters:
        parameter.grad = torch.empty_like(parameter).copy_(randn(2, 3).sign())
    expected = [x - 0.25 * x.grad for x in parameters]
    apply_adamw(AdamWState(parameters, None), Hyperparameters(0.25, 0.98, 0.0), 0.9)
    torch.testing.assert_close(parameters, expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("dim", [50, 64])
def test_row_update_changes_rows_with_a_gradient_alone(dim, backend):
    table = randn(200, dim)
    moments = torch.zeros(200, 2, device=DEVICE)
    expected = table.double()
    mean_squares = [0.0] * 200
    step_counts = [0] * 200
    for _ in range(3):
        ids = torch.randint(120, (150,)).sort().values.to(DEVICE)
        has_grad = torch.cat([ids[:1] >= 0, ids.diff() != 0]) & (ids % 7 != 0)
        grad = randn(150, dim) * has_grad[:, None]
        apply_row_update(table, moments, ids, grad, Hyperparameters(0.1, 0.9, 0.5))
        for item, row in zip(ids[has_grad].tolist(), grad[has_grad].double(), strict=True):
            mean_squares[item] = 0.9 * mean_squares[item] + 0.1 * row.square().mean()
            step_counts[item] += 1
            scale = (mean_squares[item] / (1 - 0.9 ** step_counts[item])).sqrt() + 1e-8
            expected[item] -= 0.1 * (row / scale + 0.5 * expected[item])
    torch.testing.assert_close(table, expected.float())
    is_unused = torch.tensor(step_counts, device=DEVICE) == 0
    assert torch.equal(table[is_unused], expected[is_unused].float()) and not moments[is_unused].any()
