import torch
from fairseq.optim.adam import Adam

from mert_plugin.training.optimizers import FusedAdam, gradient_norm
from tests.helpers import assert_close


def test_it_has_fairseqs_rule_even_where_epsilon_matters_and_steps_are_missed(device):
    torch.manual_seed(0)
    theirs = [torch.nn.Parameter(torch.randn(shape, device=device)) for shape in ((7, 5), (33,))]
    ours = [torch.nn.Parameter(parameter.detach().clone()) for parameter in theirs]
    oracle, fused = Adam(theirs, 0.1, (0.9, 0.98), 1e-6, 0.01), FusedAdam(ours, 0.1, (0.9, 0.98), 1e-6, 0.01)
    for step in range(12):
        for index, (expected, actual) in enumerate(zip(theirs, ours)):
            expected.grad = None if index and step % 3 == 0 else 1e-6 * torch.randn_like(expected)
            actual.grad = None if expected.grad is None else 50 * expected.grad
        assert_close(
            gradient_norm(ours), 50 * torch.cat([p.grad.flatten() for p in theirs if p.grad is not None]).norm()
        )
        oracle.step()
        fused.divisor = torch.tensor(50.0, device=device)
        fused.step()
    for expected, actual in zip(theirs, ours):
        assert_close(actual, expected, 1e-5)
        assert fused.state[actual]["step"] == oracle.state[expected]["step"]
