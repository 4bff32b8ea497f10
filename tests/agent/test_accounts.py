"""Which account a job may have. `tests/live/test_accounts.py` runs them."""

import msgspec
import pytest

from phalanx_agent.supervisor import accounts, plans


@pytest.mark.parametrize("name", ["no-such-account", ""])
def test_nobody_becomes_root_by_lacking_an_account_even_under_a_stored_policy_that_allowed_it(name):
    stored = '{"allow_root": true, "min_uid": 1000, "allow_setuid": false, "strangers_as_root": true}'
    policy = msgspec.json.decode(stored, type=plans.Policy)

    assert accounts.find("root", policy, "n0") is None
    with pytest.raises(accounts.RefusedError, match="no account"):
        accounts.find(name, policy, "n0")


def test_an_agent_that_cannot_change_accounts_lends_its_own_only_to_a_token_that_names_it():
    assert accounts.find(accounts.own_name(), None, "n0") is None
    with pytest.raises(accounts.RefusedError, match=f"--unix-user {accounts.own_name()}"):
        accounts.find("somebody-else", None, "n0")
