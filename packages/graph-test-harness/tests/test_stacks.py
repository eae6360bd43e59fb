"""The reader of faulthandler's dumps, on dumps that faulthandler wrote."""

import faulthandler
import tempfile

from hypothesis import given
from hypothesis import strategies as st

from graph_test_harness._ranks import stacks

names = st.text(st.characters(min_codepoint=32, exclude_categories=["Cs"]), min_size=1, max_size=20)


@given(names.filter(lambda name: "\\" not in name), st.integers(0, 50))
def test_a_frame_survives_the_round_trip(file, blank_lines):
    code = compile("\n" * blank_lines + "dump(out)", file, "exec")
    with tempfile.TemporaryFile("w+") as out:
        exec(code, {"dump": faulthandler.dump_traceback, "out": out})
        out.seek(0)
        main_thread = stacks.parse(out.read())[0]
    assert main_thread[-1] == stacks.Frame(file, blank_lines + 1, "<module>")


@given(st.lists(st.sampled_from(["Thread 0x1", '  File "', '", line 3 in ', "\n", "\\U"]) | names))
def test_any_text_gives_stacks_or_nothing(pieces):
    assert all(stacks.parse("".join(pieces)))
