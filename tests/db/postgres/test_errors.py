import pytest

from tests.support.stores import run_sql
from transcript import Store, StoreError


@pytest.mark.parametrize(
    ("state", "advice"),
    [
        ("42501", "the role's rights"),
        ("3F000", "the URL"),
        ("42P01", "transcript verify"),
        ("23505", "transcript verify"),
        ("XX001", "pg_amcheck"),
        ("P0001", "The server's log has more, under SQLSTATE P0001"),
    ],
)
async def test_the_advice_fits_the_kind_of_refusal(postgres_url, state, advice):
    async with Store.open(postgres_url) as store:
        with pytest.raises(StoreError, match=advice) as raised:
            await run_sql(store, f"DO $$ BEGIN RAISE SQLSTATE '{state}'; END $$")
    assert not raised.value.retryable
