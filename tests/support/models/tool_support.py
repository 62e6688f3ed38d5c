"""A random model whose template has tools and thinking, and what to ask it."""

import torch
from tiny import END_OF_TURN, tiny_model, tiny_tokenizer

from llm.export import export

TEMPLATE = """
{%- if tools %}<|im_start|>system
{% for tool in tools %}{{ tool.function.name }} {% endfor %}<|im_end|>
{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
{{- message.content }}
{%- for call in message.tool_calls or [] %}
<tool_call>{{ call.function | tojson }}</tool_call>
{%- endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking %}<think>{% else %}<think></think>{% endif %}
{%- endif %}"""
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 4}, "unit": {"enum": ["°C", "°F"]}},
    "required": ["city", "unit"],
    "additionalProperties": False,
}
FORMAT = {"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "time"}},
]
WEATHER = {"type": "function", "function": {"name": "weather"}}
ASK = [{"role": "user", "content": "hello world"}]


def tool_tokenizer(template=TEMPLATE):
    """The marks of thinking are tokens, and those of calls are not."""
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = template
    return tokenizer


def export_tool_model(folder, template=TEMPLATE):
    """Through a constant channel, the model likes to stop, and dislikes white space and escapes.

    Otherwise it would fill its JSON with those, which only takes time.
    """
    tokenizer = tool_tokenizer(template)
    model = tiny_model(num_hidden_layers=1, tie_word_embeddings=False, eos_token_id=END_OF_TURN)
    liking = [-4.0 * (tokenizer.decode([id]).strip() in ("", "\\")) for id in range(512)]
    liking[END_OF_TURN] = 4
    model.model.embed_tokens.weight.data[:, 0] = 10
    model.lm_head.weight.data[:, 0] = torch.tensor(liking)
    return _export(folder, model, tokenizer)


def export_taught_model(folder, tokenizer, lessons):
    """Each lesson is a prompt's ids, and a reply that the model learns by heart."""
    model = tiny_model(num_hidden_layers=1, tie_word_embeddings=False, eos_token_id=END_OF_TURN)
    examples = []
    for prompt, reply in lessons:
        ids = [*tokenizer.encode(reply), END_OF_TURN]
        examples.append((torch.tensor([prompt + ids]), torch.tensor([[-100] * len(prompt) + ids])))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(80):
        optimizer.zero_grad()
        sum(model(ids, labels=labels).loss for ids, labels in examples).backward()
        optimizer.step()
    return _export(folder, model, tokenizer)


def _export(folder, model, tokenizer):
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    options = {
        "context": 256,
        "prefill": 16,
        "verify": 0,
        "calibration_tokens": 512,
        "check": False,
    }
    return export(folder, folder / "x.pte", soc="SA8255", emulator=True, scheme="16a8w", **options)
