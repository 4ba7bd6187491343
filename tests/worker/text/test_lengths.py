"""Where a prompt begins and ends, and where an answer may stop."""

import pytest

from in_process import InProcess
from inferq_shared.errors import InferqError
from scripted import END, TEMPLATE, TURN, Engine, Vocabulary, chat, script
from templates import JOB, Pieces, markers_in, outcome, planner_for, real_templates

TEMPLATES = real_templates()
FAMILIES = ["Qwen3.5-4B", "GLM-4.7-Flash", "google-gemma-4-31B-it", "openai-gpt-oss-120b", "deepseek-ai-DeepSeek-V3.2"]
FAMILIES += ["meta-llama-Llama-3.1-8B-Instruct", "mistralai-Ministral-3-14B-Reasoning-2512", "Cohere2MoE"]


def said(body, **options):
    choice = InProcess(**options).choice(body)
    return choice["message"]["content"], choice["finish_reason"]


def test_no_end_token_or_stop_ends_an_answer_before_min_tokens():
    filler = {ord("x"): 1}
    assert said(chat("ab", min_tokens=5, logit_bias=filler)) == ("abxxx", "stop")
    assert said(chat("a.b.c.d", min_tokens=3, stop=".")) == ("a.b", "stop")
    assert said(chat("ab..c", min_tokens=3, stop="..")) == ("ab", "stop")
    assert said(chat("a.b.c", min_tokens=2, stop_token_ids=[ord(".")], logit_bias=filler)) == ("axb", "stop")


def test_a_constraint_prevails_over_min_tokens():
    assert said(chat("ab", min_tokens=9, guided_regex="abc?")) == ("abc", "stop")


def test_a_stop_token_ends_the_answer_and_is_left_out_even_with_ignore_eos():
    assert said(chat("a", "<|end|>", "b.c", stop_token_ids=[ord(".")], ignore_eos=True)) == ("ab", "stop")
    with pytest.raises(InferqError, match="stop_token_ids: token ids run from 0"):
        said(chat(stop_token_ids=[10**6]))


def echo_of(prompt, vocabulary=None, **fields):
    result = InProcess(Engine(100), vocabulary).run({"prompt": prompt, "echo": True, "max_tokens": 0, **fields})
    return [choice["text"] for choice in result["choices"]], result.get("truncated", False)


def test_truncating_keeps_a_prompts_last_tokens_and_its_bos():
    assert echo_of(["ab", "abcdef", list(b"uvwxyz")], truncate_prompt_tokens=3) == (["ab", "def", "xyz"], True)
    assert echo_of("abc", truncate_prompt_tokens=3) == (["abc"], False)
    vocabulary = Vocabulary()
    vocabulary.start_token = TURN
    for prompt in ("abcdef", "." * 10_000 + "ef"):
        assert echo_of(prompt, vocabulary, truncate_prompt_tokens=3) == (["<|turn|>ef"], True)


@pytest.mark.parametrize(
    ("kept", "max_tokens", "length"), [(-1, 10, 90), (-1, None, 75), (5000, 60, 75), (99, 60, 99), (20, None, 20)]
)
def test_truncating_to_fit_leaves_room_for_the_answer(kept, max_tokens, length):
    result = InProcess(Engine(100)).run(chat("x" * 500, truncate_prompt_tokens=kept, max_tokens=max_tokens))
    assert (result["usage"]["prompt_tokens"], result["truncated"]) == (length, True)


def test_a_huge_message_is_truncated_after_tokenising_a_small_part_and_its_markers_stay_text():
    class Counting(Vocabulary):
        characters = 0

        def encode(self, text, *, controls):
            self.characters += len(text)
            return super().encode(text, controls=controls)

    planner = planner_for(TEMPLATE, vocabulary := Counting(), Engine(100))
    body = {"messages": [{"role": "user", "content": "a<|end|>" * 50_000}], "truncate_prompt_tokens": 50}
    tokens = planner.plan(JOB, body).sequences[0].tokens
    assert (bytes(tokens[:-1]), END in tokens) == ((b"a<|end|>" * 7)[-49:], False)
    assert vocabulary.characters < 20_000


def continuing(text, question="a", **fields):
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": text}]
    return {"messages": messages, "continue_final_message": True, **fields}


@pytest.mark.parametrize("name", FAMILIES)
def test_a_continued_message_ends_the_prompt_and_the_answer_keeps_its_first_space(name):
    markers = markers_in(TEMPLATES[name])
    vocabulary = Pieces(controls=markers)
    vocabulary.pads_first_word = True
    text = f"Red{markers[0]}, green,"
    answers = planner_for(TEMPLATES[name], vocabulary).plan(JOB, continuing(text))
    (sequence,) = answers.sequences
    assert sequence.tokens[-len(text.encode()) :] == list(text.encode())
    sequence.force([*b" blue.", 256])
    assert outcome(answers) == ("", " blue.", [], "stop")


def test_a_constraint_holds_what_follows_a_continued_message():
    template = "{% for m in messages %}{{ '<|answer|>' if m.role == 'assistant' }}{{ m.content }}{% endfor %}"
    body = continuing("So: ", script("....maybe"), guided_choice=["no", "maybe"])
    assert said(body, template=template) == ("maybe", "stop")


def test_a_template_that_hides_the_last_message_cannot_continue_it():
    with pytest.raises(InferqError) as refusal:
        said(continuing("So"), template="{{ messages[0].content }}<|answer|>")
    assert refusal.value.param == "continue_final_message"
