import json

from tests.released.surface import RELEASED, surface


def test_nothing_that_was_released_is_gone():
    today, released = surface(), json.loads(RELEASED.read_bytes())
    assert released.keys() <= today.keys()
    assert {name: gone for name, members in released.items() if (gone := set(members) - today[name])} == {}
