"""Train a small force field on energies and forces, to one hash for any split and order of edges.

python examples/force_field.py
torchrun --nproc-per-node 2 examples/force_field.py --part-size 1 --shuffle-edges
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import Tensor, nn

import reprosum.torch as rt

STEPS, WIDTH, CUT_OFF = 6, 16, 2.5


def neighbours(places: Tensor, molecule: Tensor) -> Tensor:
    is_near = (places[:, None] - places).norm(dim=2) < CUT_OFF
    return (is_near & (molecule[:, None] == molecule)).fill_diagonal_(False).nonzero().T


def labelled_molecule() -> tuple[Tensor, Tensor, Tensor]:
    """Return some atoms' places, and their energy and forces under a Morse potential."""
    places = (2 * torch.rand(int(torch.randint(3, 8, ())), 3)).requires_grad_()
    energy = ((1 - torch.exp(1 - torch.pdist(places))).square() - 1).sum()
    return places.detach(), energy.detach(), -torch.autograd.grad(energy, places)[0]


def joined(molecules: list[tuple[Tensor, Tensor, Tensor]]) -> list[Tensor]:
    places, energies, forces = zip(*molecules, strict=True)
    molecule = torch.repeat_interleave(torch.tensor([len(x) for x in places]))
    return [torch.cat(places), molecule, torch.stack(energies), torch.cat(forces)]


class ForceField(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.centres = nn.Buffer(torch.linspace(0, CUT_OFF, WIDTH))
        self.message = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.SiLU())
        self.energy = nn.Sequential(
            nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.PReLU(), nn.Linear(WIDTH, 1)
        )

    def forward(self, places: Tensor, molecule: Tensor, edges: Tensor) -> Tensor:
        distances = (places[edges[0]] - places[edges[1]]).norm(dim=1, keepdim=True)
        messages = self.message(torch.exp(-4 * (distances - self.centres).square()))
        atoms = places.new_zeros(len(places), WIDTH).index_add(0, edges[0], messages)
        energies = places.new_zeros(int(molecule[-1]) + 1)
        return energies.index_add(0, molecule, self.energy(atoms)[:, 0])


@rt.reproducible()
def main(part_size: int | None, shuffles_edges: bool) -> str:
    torch.manual_seed(0)
    model, data = ForceField(), [labelled_molecule() for _ in range(20)]
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    for step in rt.Loader(data, 8, part_size=part_size, collate_fn=joined).steps(0, STEPS):
        with rt.global_batch(model) as batch:
            for places, molecule, true_energies, true_forces in step:
                edges = neighbours(places, molecule)
                edges = edges[:, torch.randperm(edges.shape[1])] if shuffles_edges else edges
                energies = model(places.requires_grad_(), molecule, edges)
                forces = -torch.autograd.grad(energies.sum(), places, create_graph=True)[0]
                # One mean is over the molecules, and the other over the forces' components.
                batch.backward(
                    [(energies - true_energies).square(), 10 * (forces - true_forces).square()]
                )
        optimiser.step()
    return f"loss {batch.loss:.6f}, weights {rt.fingerprint(model)}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--part-size", type=int)
    parser.add_argument("--shuffle-edges", action="store_true")
    given = parser.parse_args()
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    outcome = main(given.part_size, given.shuffle_edges)
    if os.environ.get("RANK", "0") == "0":
        print(outcome)
    if dist.is_initialized():
        dist.barrier()  # gloo aborts if Python exits while its threads still hold a tensor
        dist.destroy_process_group()
