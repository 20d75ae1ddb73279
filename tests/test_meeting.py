"""Passes on one base share its blocks, and get what each would get alone."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass

import pytest
import torch
from support import tiny, trained

import porting
from porting.forward import Products
from porting.forward.meeting import Meeting
from porting.processes import ProcessGroup
from porting.storage.file import LocalFile
from porting.tensors import Adapted, LazyTensor, Sum, Workers

INPUTS = torch.linspace(-1, 1, 18).view(3, 6)


@dataclass(frozen=True, eq=False, repr=False)
class Counted(LazyTensor):
    values: torch.Tensor
    reads: list

    def fill(self, start, out):
        self.reads.append(start)
        if self.values.isnan().any():
            raise OSError("the disk is gone")
        out.copy_(self.values[start[0] : start[0] + len(out)])


def matrix(*shape, value=None):
    values = torch.randn(shape) if value is None else torch.full(shape, value)
    return Counted(shape, torch.float32, values, [])


def run_passes(*routes):
    """Each route is a list of steps with a weight. Gives a future of each pass's products."""
    meeting = Meeting()

    def run(route, seat, leave):
        products = Products(torch.device("cpu"), Workers(None, 1), ProcessGroup(), id, nullcontext(), seat)
        with leave:
            return [meeting.move(seat, step) or products.linear(INPUTS, weight) for step, weight in route]

    leaves = [ExitStack() for _ in routes]
    seats = [leave.enter_context(meeting.seat(w for _, w in route)) for route, leave in zip(routes, leaves)]
    pool = ThreadPoolExecutor(len(routes))
    return [pool.submit(run, *arguments) for arguments in zip(routes, seats, leaves)]


def test_each_gets_its_own_product_from_one_read():
    base, first, second = matrix(4, 6), matrix(4, 6), matrix(4, 6)
    adapted = Adapted((4, 6), torch.float32, base, matrix(4, 2), matrix(2, 6), 0.5)
    weights = [Sum.of(adapted, first), base, adapted, Sum.of(base, second)]
    products = [running.result(20)[0] for running in run_passes(*([(0, weight)] for weight in weights))]
    assert len(base.reads) == 1
    for product, weight in zip(products, weights):
        torch.testing.assert_close(product, INPUTS @ weight.read().T)


def test_passes_that_take_other_routes_finish_and_meet_again():
    one, two, last = matrix(4, 6), matrix(4, 6), matrix(4, 6)
    routes = [(0, one), (0, two), (2, last)], [(0, two), (1, one), (2, last)]
    for route, running in zip(routes, run_passes(*routes)):
        for (_, weight), product in zip(route, running.result(20)):
            torch.testing.assert_close(product, INPUTS @ weight.values.T)
    assert len(last.reads) == 1


def test_a_failed_read_fails_all_that_met():
    broken = matrix(4, 6, value=torch.nan)
    for running in run_passes([(0, broken)], [(0, broken)]):
        with pytest.raises(OSError, match="the disk is gone"):
            running.result(20)


def test_an_adapters_base_is_read_by_the_writer_and_once_for_the_checks(monkeypatch, tmp_path, out):
    shape = {"num_hidden_layers": 24, "hidden_size": 128, "intermediate_size": 384}
    tiny(**shape).bfloat16().save_pretrained(tmp_path / "base")
    trained(tiny(**shape), tmp_path / "lora", target_modules="all-linear")
    file, counts, read_into = tmp_path / "base/model.safetensors", [], LocalFile.read_into

    def counted(self, offset, buffer):
        if self.path == file:
            counts.append(len(buffer))
        read_into(self, offset, buffer)

    monkeypatch.setattr(LocalFile, "read_into", counted)
    assert porting.port(tmp_path / "base", out, lora=tmp_path / "lora").logits_were_compared
    assert sum(counts) / file.stat().st_size < 2.5
