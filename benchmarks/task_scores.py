"""Scores a multiple-choice task with lm-evaluation-harness, through the server and in float.

    pip install "lm-eval[api]"
    python benchmarks/task_scores.py x.pte [flags of llm.serve]

The task is model-written: 240 questions on capitals, opposites and trades, each with the right
answer and two answers to other questions of its kind. Nothing is downloaded.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from serving import serving

from llm.artifact.manifest import read_manifest
from llm.base import console

KINDS = {
    "The capital of {} is": """France:Paris Spain:Madrid Italy:Rome Germany:Berlin Austria:Vienna
        Poland:Warsaw Norway:Oslo Sweden:Stockholm Finland:Helsinki Denmark:Copenhagen Greece:Athens
        Portugal:Lisbon Ireland:Dublin Hungary:Budapest Romania:Bucharest Bulgaria:Sofia
        Serbia:Belgrade Croatia:Zagreb Slovenia:Ljubljana Slovakia:Bratislava Latvia:Riga
        Estonia:Tallinn Lithuania:Vilnius Belarus:Minsk Albania:Tirana Iceland:Reykjavik
        Malta:Valletta Cyprus:Nicosia Armenia:Yerevan Azerbaijan:Baku Japan:Tokyo China:Beijing
        Thailand:Bangkok Vietnam:Hanoi Laos:Vientiane Nepal:Kathmandu Bhutan:Thimphu Iran:Tehran
        Iraq:Baghdad Jordan:Amman Lebanon:Beirut Oman:Muscat Qatar:Doha Bahrain:Manama
        Uzbekistan:Tashkent Tajikistan:Dushanbe Kyrgyzstan:Bishkek Bangladesh:Dhaka Egypt:Cairo
        Kenya:Nairobi Uganda:Kampala Rwanda:Kigali Ghana:Accra Senegal:Dakar Mali:Bamako
        Niger:Niamey Nigeria:Abuja Angola:Luanda Zambia:Lusaka Zimbabwe:Harare Namibia:Windhoek
        Botswana:Gaborone Malawi:Lilongwe Mozambique:Maputo Morocco:Rabat Liberia:Monrovia
        Eritrea:Asmara Gabon:Libreville Peru:Lima Chile:Santiago Ecuador:Quito Uruguay:Montevideo
        Venezuela:Caracas Cuba:Havana Jamaica:Kingston Nicaragua:Managua Canada:Ottawa
        Australia:Canberra Fiji:Suva Samoa:Apia""",
    "The opposite of {} is": """hot:cold big:small fast:slow high:low long:short light:dark wet:dry
        rich:poor young:old hard:soft strong:weak happy:sad early:late full:empty open:closed
        clean:dirty loud:quiet thick:thin wide:narrow deep:shallow sweet:sour smooth:rough
        tight:loose sharp:blunt cheap:expensive safe:dangerous easy:difficult true:false good:bad
        near:far first:last north:south east:west up:down left:right day:night summer:winter
        love:hate war:peace friend:enemy buy:sell push:pull give:take win:lose laugh:cry rise:fall
        arrive:depart accept:reject remember:forget borrow:lend import:export expand:contract
        attack:defend create:destroy increase:decrease ancient:modern major:minor maximum:minimum
        public:private urban:rural guilty:innocent brave:cowardly generous:stingy humble:proud
        tame:wild fresh:stale solid:liquid convex:concave vertical:horizontal temporary:permanent
        scarce:abundant opaque:transparent amateur:professional entrance:exit question:answer
        profit:loss victory:defeat supply:demand host:guest ceiling:floor""",
    "A person who works with {} is called a": """bread:baker meat:butcher wood:carpenter
        pipes:plumber teeth:dentist hair:barber flowers:florist clay:potter iron:blacksmith
        stone:mason cloth:tailor shoes:cobbler gems:jeweler locks:locksmith glass:glazier
        barrels:cooper hides:tanner grain:miller beer:brewer wine:vintner sheep:shepherd
        bees:beekeeper crops:farmer nets:fisherman coal:miner engines:mechanic aircraft:pilot
        ships:sailor trains:conductor maps:cartographer books:librarian laws:lawyer news:journalist
        cameras:photographer money:banker drugs:pharmacist animals:veterinarian rocks:geologist
        plants:botanist weather:meteorologist molecules:chemist atoms:physicist
        equations:mathematician code:programmer pupils:teacher patients:nurse scalpels:surgeon
        brushes:painter chisels:sculptor melodies:composer verses:poet scripts:director
        puppets:puppeteer tricks:magician jokes:comedian recipes:chef cocktails:bartender
        coffee:barista letters:postman fires:firefighter clues:detective weapons:soldier
        looms:weaver clocks:clockmaker hats:milliner candles:chandler arrows:fletcher
        roofs:roofer torches:welder lawns:gardener axes:lumberjack horses:groom births:midwife
        feet:podiatrist skin:dermatologist hearts:cardiologist fossils:paleontologist
        languages:linguist exhibits:curator athletes:coach""",
}


def write_task(folder: Path, lead: str) -> None:
    """`lead` comes before each question."""
    rng, items = random.Random(0), []
    for question, text in KINDS.items():
        answers = dict(pair.split(":") for pair in text.split())
        for word, answer in answers.items():
            choices = [answer, *rng.sample([a for a in answers.values() if a != answer], 2)]
            rng.shuffle(choices)
            text = lead + question.format(word)
            items.append({"question": text, "choices": choices, "label": choices.index(answer)})
    (folder / "items.jsonl").write_text("".join(json.dumps(item) + "\n" for item in items))
    task = {
        "task": "facts",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "items.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    }
    (folder / "facts.yaml").write_text(json.dumps(task))


def score(folder: Path, model: str, arguments: str, *flags: str) -> list[dict]:
    """Returns lm-eval's record of each item."""
    command = [sys.executable, "-m", "lm_eval", "--model", model, "--model_args", arguments]
    command += ["--tasks", str(folder / "facts.yaml"), "--log_samples", "--output_path", model]
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder / "cache")}
    subprocess.run([*command, *flags], cwd=folder, env=os.environ | offline, check=True)
    (samples,) = (folder / model).rglob("samples_*.jsonl")
    return [json.loads(line) for line in samples.read_text().splitlines()]


def main(pte: Path, flags: list[str]) -> int:
    manifest = read_manifest(pte)
    source, length = manifest.model.source, max(manifest.recipe.context) - 1
    with tempfile.TemporaryDirectory() as work:
        folder = Path(work)
        write_task(folder, "")
        with serving(pte, *flags) as server:
            arguments = f"base_url={server.url}/completions,model={source},max_length={length}"
            served = score(folder, "local-completions", arguments)
        arguments = f"pretrained={source},dtype=float32"
        in_float = score(folder, "hf", arguments, "--device=cpu", "--batch_size=16")
    points = [100 * sum(item["acc"] for item in run) / len(run) for run in (served, in_float)]
    names = "through the server", "transformers, float32"
    rows = [(name, f"{x:.1f}") for name, x in zip(names, points, strict=True)]
    print(console.table((f"{len(served)} items", "accuracy, %"), *rows))
    differing = sum(a["acc"] != b["acc"] for a, b in zip(served, in_float, strict=True))
    print(f"{differing} items are right in one and wrong in the other")
    return abs(points[0] - points[1]) > 2


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:]))
