"""Two gloo ranks under DDP against one process. This file is also the ranks' program."""

import itertools
import os
import subprocess
import sys

import torch
import torch.distributed as dist

from ksse.contrastive.losses import InfoNCELoss, SpectralContrastiveLoss

ROWS = 10
# Output widths on both sides of the batch size, and even, uneven and one-row shares.
CASES = list(itertools.product([SpectralContrastiveLoss, InfoNCELoss], [4, 7, 16], [5, 3, 1]))


def loss_and_gradient(loss, width, rows, wrap=lambda network: network):
    torch.manual_seed(0)
    network = torch.nn.Linear(6, width, dtype=torch.float64)
    images = torch.randn(2, ROWS, 6, dtype=torch.float64)
    wrapped = wrap(network)
    value = loss(*wrapped(images[:, rows]))
    value.backward()
    return value.detach(), network.weight.grad


def test_two_ranks_equal_one_process(tmp_path):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    ranks = [
        subprocess.Popen([sys.executable, __file__, str(rank), tmp_path], env=environment)
        for rank in range(2)
    ]
    assert [rank.wait(timeout=900) for rank in ranks] == [0, 0]
    whole = [loss_and_gradient(loss(), width, slice(None)) for loss, width, _ in CASES]
    for rank, rows in enumerate([slice(5), slice(5, None)]):
        found = torch.load(tmp_path / f"{rank}.pt")
        torch.testing.assert_close(found["together"], whole, rtol=1e-10, atol=1e-12)
        alone = loss_and_gradient(SpectralContrastiveLoss(), 4, rows)
        torch.testing.assert_close(found["alone"], alone)


def run_rank(rank, directory):
    dist.init_process_group("gloo", f"file://{directory}/meeting", rank=rank, world_size=2)
    shares = {cut: slice(cut, None) if rank else slice(cut) for *_, cut in CASES}
    ddp = torch.nn.parallel.DistributedDataParallel
    together = [loss_and_gradient(loss(), width, shares[cut], ddp) for loss, width, cut in CASES]
    alone = loss_and_gradient(SpectralContrastiveLoss(across_ranks=False), 4, shares[5])
    torch.save({"together": together, "alone": alone}, f"{directory}/{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), sys.argv[2])
