"""Reading files up to a limit."""

import io
import random

import pytest

from edge_smcsd import InputError, files


class Watched(io.BytesIO):
    largest_request = 0

    def read(self, size):
        self.largest_request = max(self.largest_request, size)
        return super().read(size)


@pytest.mark.parametrize("most", [0, 12, 2**16, 2**16 + 1, 200_000, 200_001, 10**12])
def test_a_file_is_read_to_the_limit_without_asking_for_all_of_it(most):
    content = random.Random(0).randbytes(200_000)
    file = Watched(content)
    assert files.read_at_most(file, most) == content[:most]
    assert file.tell() == min(most, len(content))
    assert file.largest_request < len(content)


def test_a_text_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(files, "LONGEST_TEXT", 10**6)
    assert files.read_stream(io.BytesIO(b"a" * 10**6), "it") == "a" * 10**6
    with pytest.raises(InputError, match="it is over the limit of 1 MB"):
        files.read_stream(io.BytesIO(b"a" * (10**6 + 1)), "it")
