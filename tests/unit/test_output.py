import itertools

from hypothesis import given
from hypothesis import strategies as st

from inferq_worker.text.output import Output

ATOMS = [b"a", b"b", b"E", "é".encode(), "🦊".encode(), b"\xf0\x9f", b"\xff"]


def run(pieces, stops):
    output, text = Output(stops), ""
    for piece in pieces:
        text += output.push(piece)
        if output.stopped:
            return text, True
    return text + output.push(b"", last=True), output.stopped


@given(st.lists(st.sampled_from(ATOMS)).map(b"".join), st.lists(st.text("abé🦊", min_size=1, max_size=4)), st.data())
def test_any_split_gives_the_text_before_the_first_stop(data, stops, draws):
    text = data.decode(errors="replace")
    matches = [(end, end - len(stop)) for end in range(len(text) + 1) for stop in stops if text[:end].endswith(stop)]
    expected = (text[: min(matches)[1]], True) if matches else (text, False)
    cuts = sorted(draws.draw(st.lists(st.integers(0, len(data)))))
    assert run([data[start:end] for start, end in itertools.pairwise([0, *cuts, len(data)])], stops) == expected


def test_only_text_that_could_begin_a_stop_is_held_back():
    output = Output(["END"])
    assert [output.push(piece) for piece in (b"ok E", b"N", b"E", b"x")] == ["ok ", "", "EN", "Ex"]
