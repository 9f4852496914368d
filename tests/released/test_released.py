import json

import pytest

from tests.released.surface import DOCUMENTS, NEED_TRANSFORMERS, RELEASED, arguments, flags, has, keys_of

LISTED = json.loads(RELEASED.read_bytes())


def test_no_released_name_argument_or_flag_is_gone():
    today = dict((*arguments(), *flags()))
    assert LISTED.keys() - DOCUMENTS.keys() <= today.keys()
    gone = [
        f"{owner}.{name}"
        for owner in LISTED.keys() - DOCUMENTS.keys()
        for name in LISTED[owner]
        if name not in today[owner] and not has(owner, name)
    ]
    assert gone == []


@pytest.mark.parametrize("document", DOCUMENTS)
def test_no_released_json_key_is_gone(document, tmp_path):
    if document in NEED_TRANSFORMERS:
        pytest.importorskip("transformers")
    assert set(LISTED[document]) - keys_of(DOCUMENTS[document](tmp_path)) == set()
