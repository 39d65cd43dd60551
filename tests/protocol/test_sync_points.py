from hypothesis import given
from hypothesis import strategies as st

from distkeras.protocol.progress import SyncPoints

intervals = st.none() | st.integers(1, 40)


@given(st.integers(1, 30), intervals, intervals, st.integers(0, 99), st.integers(1, 20))
def test_sync_points_against_a_list_of_them(epoch_rows, validation_every, hooks_every, before, more):
    sync_points, rows, after = (
        SyncPoints(epoch_rows, validation_every, hooks_every),
        range(before + 1, 200),
        before + more,
    )
    validations = [row for row in rows if validation_every and row % validation_every == 0]
    hooks = [row for row in rows if row % epoch_rows % (hooks_every or epoch_rows) == 0]
    assert sync_points.next_after(before) == min(validations + hooks)
    assert sync_points.validation_between(before, after) == any(row <= after for row in validations)
    assert sync_points.hook_between(before, after) == any(row <= after for row in hooks)
