"""Load plans for any stored and any wanted layout, checked index by index."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from ckpt.core.box import Box
from ckpt.planning.load import ROUND_BYTES, plan_load
from tests.support.boxes import cells, shapes, tilings
from tests.support.simulation import described, reports_of


@given(shapes, st.booleans(), st.data())
def test_every_rank_gets_what_it_wants_and_each_block_has_one_reader(shape, broadcast, data):
    blocks = data.draw(tilings(shape))
    layouts = [blocks, data.draw(tilings(shape)), data.draw(tilings(shape))]
    wanted = [data.draw(st.lists(st.sampled_from(data.draw(st.sampled_from(layouts))), unique=True)) for _ in range(4)]
    reports = reports_of([[described("w", shape, box) for box in boxes] for boxes in wanted])

    _, shares, _ = plan_load(reports, lambda key: blocks, broadcast=broadcast)

    reads = []
    for rank, share in enumerate(shares):
        alone = [part for _, _, parts in share.alone for part in parts]
        received = [piece for shared in share.shared_reads for piece, takers in shared.pieces if rank in takers]
        assert sorted(cell for box in alone + received for cell in cells(box)) == sorted(
            cell for box in wanted[rank] for cell in cells(box)
        )
        reads += [(rank, box) for box in alone + [t.box for t in share.shared_reads if t.reader == rank]]
        for shared in share.shared_reads:
            takers = {taker for _, takers in shared.pieces for taker in takers}
            assert len(takers) > 1
            assert all(shared in shares[taker].shared_reads for taker in takers)
    for block in blocks:
        assert len({rank for rank, box in reads if box.intersect(block)}) <= 1


def test_a_reader_holds_a_bounded_amount_for_others_in_each_round():
    shape, size = (1 << 16, 1 << 14), 8
    blocks = Box.whole(shape).blocks(1 << 20)
    columns = [Box((0, rank * shape[1] // size), (shape[0], shape[1] // size)) for rank in range(size)]

    _, shares, rounds = plan_load(
        reports_of([[described("w", shape, box)] for box in columns]), lambda key: blocks, broadcast=False
    )

    held = Counter()
    for shared in shares[0].shared_reads:
        held[shared.reader, shared.round] += 4 * shared.box.numel
    assert sum(held.values()) == 4 << 30
    assert max(held.values()) <= ROUND_BYTES
    assert rounds == (4 << 30) // size // ROUND_BYTES
