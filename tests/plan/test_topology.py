"""Planning alone, for every rank of meshes too large to start."""

import itertools
import math
from collections import Counter

import numpy as np
import pytest

from halfstep._plan.topology import DATA_DIMS, Held, Mesh, plan_topology

SIZES = {"dp_replicate": 2, "dp_shard": 3, "ep": 2, "tp": 2, "pp": 2}
TIED = [("embed", "head")]


def shuffled_mesh(seed):
    generator = np.random.default_rng(seed)
    names = tuple(generator.permutation(list(SIZES)).tolist())
    shape = tuple(SIZES[name] for name in names)
    mesh = Mesh(names, shape, tuple(generator.permutation(math.prod(shape)).tolist()))
    places = dict(zip(mesh.ranks, itertools.product(*map(range, shape))))
    return mesh, [dict(zip(names, places[rank])) for rank in range(len(places))]


def holdings(at):
    stage, rows = at["pp"], (3, 2)[at["tp"]]
    return (
        Held(("embed", "head")[stage], "trained", (rows, 4), mesh=0, split=(("tp", 0),)),
        Held(f"{stage}.copied", "trained", (4,)),
        Held(f"{stage}.partial", "trained", (4,), mesh=0, partial=True),
        Held(f"{stage}.expert{at['ep']}", "trained", (4,)),
        Held(f"{stage}.stacked", "trained", (1, rows), mesh=0, split=(("ep", 0), ("tp", 1))),
    )


# For each kind of tensor, the dimensions along which its gradient has different terms.
DP = {"dp_replicate", "dp_shard"}
TERMS = {"embed": DP | {"ep", "pp"}, "copied": DP | {"ep"}, "partial": DP | {"ep", "tp"}, "expert": DP, "stacked": DP}


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_each_term_is_summed_once_and_each_element_counts_once(seed, sharded):
    mesh, places = shuffled_mesh(seed)
    job = [holdings(at) for at in places]
    plans = [plan_topology([mesh], job, TIED, rank, sharded) for rank in range(len(job))]
    roles = [{role.name: role for role in plan.roles.values()} for plan in plans]
    counted = Counter()
    for rank, at in enumerate(places):
        assert plans[rank].trained == plans[0].trained
        assert plans[rank].data_ranks == math.prod(size for dim, size in SIZES.items() if dim in DATA_DIMS)
        for held in job[rank]:
            role = plans[rank].roles[held.name]
            sharing, free = role.sharing, TERMS[role.name.split(".")[-1].rstrip("01")]
            reached = [peer for other in sharing.summed for peer in roles[other][role.name].sharing.exchange]
            assert sorted(reached) == [r for r, p in enumerate(places) if all(p[d] == at[d] for d in at.keys() - free)]
            assert {roles[other][role.name].sharing.summed for other in sharing.summed} == {sharing.summed}
            assert len({places[peer]["dp_replicate"] for peer in sharing.exchange}) == (1 if sharded else 2)
            if sharing.counts and rank == sharing.exchange[0]:
                elements = itertools.product(*(range(o, o + n) for o, n in zip(role.offset, held.shape)))
                counted.update((role.name, element) for element in elements)
    shapes = {name: shape for name, (_, shape) in plans[0].tensors.items()}
    assert (shapes["embed"], shapes["1.stacked"], len(shapes)) == ((5, 4), (2, 5), 11)
    assert counted == Counter((name, element) for name, shape in shapes.items() for element in np.ndindex(shape))


def test_tied_copies_may_lie_in_different_groups_unless_those_clip_themselves():
    mesh = Mesh(("pp",), (2,), (0, 1))

    def job(rule):
        return [(Held(name, "trained", (2,), rule=rule, group=(0, i)),) for i, name in enumerate(TIED[0])]

    assert plan_topology([mesh], job("SGD([])"), TIED, 1, True).roles["head"].group == 1
    with pytest.raises(ValueError, match="position of its group"):
        plan_topology([mesh], job("SGD([('clip_grad_norm', 1.0)])"), TIED, 1, True)
