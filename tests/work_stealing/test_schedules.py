from hypothesis import given
from hypothesis import strategies as st

from distkeras.protocol.schedules import split
from distkeras.work_stealing.schedule import ScheduleTable
from distkeras.work_stealing.windows import Windows


@given(
    st.integers(1, 90), st.integers(1, 7), st.integers(0, 2), st.integers(0, 30), st.integers(1, 6), st.integers(0, 4)
)
def test_windows_cover_every_step_once_and_end_where_they_must(rows, batch_size, first, warmup, window, ramp):
    windows = Windows(rows, batch_size, [first, 3, 5], warmup, window, ramp)
    each, epoch = [windows.steps(n, n + 1) for n in range(windows.count)], -(-rows // batch_size)
    assert [step for steps in each for step in steps] == list(range(first * epoch, 5 * epoch))
    assert all(0 < len(steps) <= min(window, 1 + n // ramp if ramp else window) for n, steps in enumerate(each))
    assert {3 * epoch, min(first * epoch + warmup, 3 * epoch)} <= {steps.start for steps in each}
    assert [windows.number_at(steps.start) for steps in each] == list(range(windows.count))
    assert sum(windows.rows(n, n + 1) for n in range(windows.count)) == (5 - first) * rows


@given(st.lists(st.tuples(st.permutations(range(3)), st.floats(0, 1), st.floats(0, 1), st.integers(0, 9)), max_size=12))
def test_however_windows_move_each_stays_in_one_schedule_and_the_past_stays_as_it_was(moves):
    def listed(rank):
        return [
            (span.owner, number) for span in schedule_table.schedules[rank] for number in range(span.first, span.stop)
        ]

    schedule_table = ScheduleTable([], 3, lambda owner, rows: Windows(rows, 2, [0, 3], 0, 2, 0))
    for owner in range(3):
        schedule_table.add_share(owner, 21 + owner)
    everything = sorted(window for rank in range(3) for window in listed(rank))
    for (giver, taker, _), *parts, count in moves:
        at = {rank: int(part * schedule_table.lengths[rank]) for rank, part in zip((giver, taker), parts, strict=True)}
        past, (given_away, kept) = (
            [listed(rank)[: at[rank]] for rank in at],
            split(schedule_table.rest(giver, at[giver]), count),
        )
        schedule_table.set_rest(giver, at[giver], kept)
        schedule_table.set_rest(taker, at[taker], [*given_away, *schedule_table.rest(taker, at[taker])])
        assert [listed(rank)[: at[rank]] for rank in at] == past
    assert sorted(window for rank in range(3) for window in listed(rank)) == everything
    for rank in range(3):
        totals = schedule_table.totals(rank)
        assert (
            schedule_table.counts(rank, schedule_table.lengths[rank])[1]
            == 3 * (21 + rank) + totals["rows_taken"] - totals["rows_given"]
        )
