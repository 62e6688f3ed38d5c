"""The default builds of real models, against transformers. Run with `pytest -m real`.

Each takes a few minutes, and downloads its model. docs/benchmarks.md has the figures themselves.
"""

import json

import pytest
from paths import ROOT
from raw_text import opening_kl

import llm
from llm.export import export
from llm.info import info

pytestmark = pytest.mark.real

# The least SQNR and the most KL of the export's check. They leave room for another CPU's rounding.
LIMITS = {"smollm2-135m": (35.5, 0.0016), "granite-4.0-350m": (31.5, 0.0021)}


@pytest.fixture(scope="module")
def build(made_once):
    def make(name):
        options = {"soc": "SM8650", "context": 1024}
        return made_once(name, (), lambda to: export(name, to / "x.pte", **options)) / "x.pte"

    return make


@pytest.mark.parametrize("name", LIMITS)
def test_the_default_build_keeps_its_accuracy(build, name):
    accuracy = info(build(name))["accuracy"]
    assert accuracy["sqnr_db"] > LIMITS[name][0] and accuracy["kl"] < LIMITS[name][1]


@pytest.mark.parametrize("name", LIMITS)
def test_raw_text_opens_as_in_float(build, name):
    text = (ROOT / "calibration/held_out/prose.txt").read_text("utf-8")
    assert opening_kl(build(name), text)[:, 1:].mean() < 0.01


def test_granite_calls_a_tool(build):
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    tool = {"name": "get_weather", "description": "The weather in a city.", "parameters": city}
    with llm.Session(build("granite-4.0-350m"), backend="sim") as session:
        ask = [{"role": "user", "content": "What is the weather in Lisbon?"}]
        reply = session.chat(ask, tools=[{"type": "function", "function": tool}], temperature=0)
    (call,) = reply["choices"][0]["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"city": "Lisbon"}
