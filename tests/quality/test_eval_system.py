"""`llm.eval --system`."""

import json

import pytest
import torch
from eval_support import command, evaluated
from paths import GOLDEN
from quant_support import float_model
from runner_support import rewritten
from tiny import tiny_tokenizer

from llm.artifact.container import read_trailer
from llm.errors import UserError

SYSTEM = {"role": "system", "content": "answer in little words"}
CHAT = [{"role": "user", "content": "hello"}, {"role": "assistant", "content": "world"}]


def test_replies_follow_the_system_prompt(tiny_model, tiny_pte, capfd):
    flags = "--tokens", 8, "--generate", 6, "--prompt", "hello", "--system", SYSTEM["content"]
    (turn,) = evaluated(capfd, tiny_pte(), *flags)["generation"]

    def reply(*chat):
        tokenizer = tiny_tokenizer()
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        padding = list(range(len(tokenizer), 512))
        model = float_model(tiny_model())
        whole = model.generate(**ids, max_new_tokens=6, do_sample=False, suppress_tokens=padding)
        return whole[0, ids.input_ids.shape[1] :].tolist()

    assert turn["replies"]["float"]["ids"] == reply(SYSTEM, CHAT[0]) != reply(CHAT[0])


@pytest.mark.parametrize("own", [[], [{"role": "system", "content": "be good"}]])
def test_a_chat_gets_it_unless_it_has_its_own(tiny_model, tiny_pte, tmp_path, capfd, own):
    (path := tmp_path / "chat.jsonl").write_text(json.dumps({"messages": own + CHAT}))
    result = evaluated(capfd, tiny_pte(), "--text", path, "--system", SYSTEM["content"])

    ids = tiny_tokenizer().apply_chat_template((own or [SYSTEM]) + CHAT, return_dict=False)
    logits = float_model(tiny_model())(torch.tensor([ids])).logits[0, 1:-1]
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor(ids[2:]))
    assert result["ppl_float"] == pytest.approx(float(loss.exp()), rel=1e-4)
    assert ("--system changes nothing" in result["stderr"]) == bool(own)


def test_what_takes_no_system_prompt_is_refused(tiny_pte, tmp_path):
    early = GOLDEN / "format1.pte"
    layouts = read_trailer(early)["text"]["chat"]
    del layouts["default"]["turns"]["system"]
    template = read_trailer(tiny_pte())["text"]["chat"] | {"system": False}
    for source, chat, message in [
        (tiny_pte(), None, r"x\.pte holds a base model"),
        (tiny_pte(), template, r"template of .*x\.pte takes no system prompt"),
        (early, layouts, r"template of .*x\.pte takes no system prompt"),
    ]:
        path = rewritten(source, tmp_path / "x.pte", text={"chat": chat})
        with pytest.raises(UserError, match=message):
            command(tiny_pte(), path, "--system", "be good")
    with pytest.raises(UserError, match=r"(?s)the context holds 128.*--system"):
        command(tiny_pte(), "--system", "word " * 200)
    with pytest.raises(SystemExit, match="2"):
        command(tiny_pte(), "--system", "\udcff")
