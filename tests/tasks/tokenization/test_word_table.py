import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lossbook.tasks.tokenization import word_table
from lossbook.tasks.tokenization.encoded import Encoded, EncodedTexts
from lossbook.tasks.tokenization.word_table import WordTable

# Round the lengths at which a key is full, and alike but for their last bytes.
words = st.builds(lambda length, end: " " + "a" * length + end, st.integers(4, 17), st.text("b\0é", max_size=2))


def spell(new):
    """A token for each byte."""
    ids = np.frombuffer("".join(new).encode(), np.uint8).astype(np.int32)
    return EncodedTexts.of(Encoded(ids, np.ones_like(ids)), [len(word.encode()) for word in new])


@given(rounds=st.lists(st.lists(st.lists(words).map("".join), max_size=3), max_size=4), bits=st.sampled_from([1, 12]))
def test_words_that_share_a_slot_or_their_first_bytes_are_told_apart(rounds, bits):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(word_table, "SLOT_BITS", bits)
        table = WordTable(lambda pair: pair[1] == " ", spell)
        for texts in rounds:
            contents = [text.encode() for text in texts]
            assert [bytes(one.ids.tolist()) for one in table.encode(contents).split()] == contents


def test_a_word_is_learnt_once_and_again_if_that_failed():
    asked = []

    def learn(new):
        asked.append(new)
        if len(asked) == 2:
            raise KeyboardInterrupt
        return spell(new)

    table = WordTable(lambda pair: pair[1] == " ", learn)
    table.encode(["a да да b".encode()])
    with pytest.raises(KeyboardInterrupt):
        table.encode([b"a c b"])
    assert bytes(table.encode([b"a c"]).tokens.ids.tolist()) == b"a c"
    assert asked == [["a", " да", " b"], [" c"], ["a", " c"]]
