"""Exports SmolLM2-135M-Instruct as a transformers user would.

exported.pt2, decomposed.pt2   128 tokens at once, no cache, eager attention
inputs.safetensors             one sample of English text for it; expected_0.npy is PyTorch's logits
calibration/                   eight other samples
decode.pt2                     one token at a time, with a static cache; tokens.npy and tokenizer.json go with it
"""

import shutil
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, PreTrainedTokenizerBase
from transformers.integrations.executorch import convert_and_export_with_cache

from fixtures.saving import save_program

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTH = 128

INPUT_TEXT = """The ferry left the harbour a little after six, while the fog still lay on the water. Most of the
passengers stayed inside, drinking tea and reading the morning paper, but an old man in a green coat stood at the
rail for the whole crossing. He had grown up on the island and had not been back for forty years. When the
lighthouse came into view he took off his hat, and a girl who was standing nearby asked him whether he was all
right. He said that he was, and that he had only just remembered the name of the dog that used to wait for him on
the pier. The girl asked what the name was, and he told her. Then the engines slowed, and the crew began to
uncoil the ropes."""

CALIBRATION_TEXTS = [
    """To make a plain loaf you need flour, water, salt and a little yeast. Stir them together in a large bowl
    until no dry patches remain, cover the bowl, and leave it for half an hour. Then wet your hands and fold the
    dough over itself a few times. Do this three more times during the next two hours. By then the dough should
    be smooth and full of bubbles. Shape it into a ball, put it in a floured basket, and let it rest in the fridge
    overnight. In the morning, heat the oven to 230 degrees with a heavy pot inside. Bake the loaf for twenty
    minutes with the lid on and twenty more with the lid off, and wait until it is cool before you cut it.""",
    """A river carries more than water. Every storm washes soil and broken rock into the streams that feed it, and
    the current moves this load toward the sea. Fast water can roll stones along the bed, but slow water holds
    only the finest silt. That is why gravel is found near the mountains and mud near the coast. On a bend, the
    flow is quickest along the outer bank, which it wears away, and slowest along the inner bank, where sand piles
    up. Over centuries the bend grows wider and wider, until a flood cuts across its neck and leaves a curved lake
    behind. Farmers value the flat land on either side, although they know that the river will someday want it
    back again.""",
    """Dear Ms. Okafor, thank you for your letter of 14 March about the heating in your flat. I am sorry that you
    have had to write to us twice. Our engineer visited the building on Tuesday and found that the pump in the
    basement had failed. A new one has been ordered and should arrive within five working days. Until then, we can
    lend you two electric heaters, and we will take 45 pounds off next month's rent to cover the cost of running
    them. Please let me know which morning would suit you for the delivery. If the rooms are still cold after the
    repair, call the office and ask for me by name, and I will come and look at the radiators myself.""",
    """The program was slow, and nobody on the team knew why. Each of us had a theory: the database, the network,
    the new logging library. After a week of arguing, someone finally ran a profiler. It showed that nine tenths
    of the time went into a single function, which checked whether a name was already in a list. With ten names
    that had cost nothing, but the list now held two hundred thousand, and the function was called once for each
    of them. We replaced the list with a hash set, a change of two lines, and the nightly job went from three
    hours to four minutes. Since then we have had a rule that nobody may propose a fix for a slow program without
    a measurement.""",
    """"Did you lock the back door?" asked Miriam. "I thought you did," said Tom. They were already an hour from
    home, and the children had just fallen asleep. "We could call the neighbours," she said. "At midnight? They
    still haven't forgiven us for the hedge." For a while neither of them spoke, and the wipers went back and
    forth. "What is there to steal, anyway?" he said at last. "The piano is too heavy, and the television doesn't
    work." Miriam laughed, and then she remembered the cake that she had left on the kitchen table, and the fox
    that came through the garden every night. "Turn around," she said. Tom sighed and began to look for the next
    exit.""",
    """Suppose that a train leaves the station at 9:15 and travels at 80 kilometres an hour. A second train leaves
    the same station at 9:45 and follows it at 120 kilometres an hour. When does the second train catch up? In the
    first half hour, the slower train covers 40 kilometres. After that, the gap closes by 40 kilometres every
    hour, because that is the difference between the two speeds. So the chase takes exactly one hour, and the
    trains meet at 10:45. We can check the answer by working out how far each has gone: one and a half hours at
    80 and one hour at 120 both come to the same distance, which is what we expected to find.""",
    """The town council voted on Monday to close the old stone bridge to cars, ending a dispute that has lasted
    almost three years. From the first of June, only buses, bicycles and people on foot will be allowed to cross.
    Engineers had warned that heavy traffic was opening cracks in two of the five arches. Several shop owners
    spoke against the plan, saying that their customers would drive to the supermarket instead, while parents from
    the nearby school handed in a petition in its favour. The mayor promised that the decision would be reviewed
    after twelve months. Work on a new car park on the east bank is expected to begin in the autumn, provided that
    the county agrees to pay half of the cost.""",
    """When you first learn to play the cello, almost everything feels wrong. The bow is held in a way that no
    sensible hand would choose, the strings hurt your fingers, and there are no marks to show where the notes are.
    My teacher told me to practise for ten minutes every day rather than two hours on Sunday, and to spend half of
    that time on long, slow, open strings. I thought this was dull advice and ignored it for a year. Then I broke
    a finger on my left hand and could play nothing else for six weeks. When the bandage came off, my sound had
    changed so much that my sister put her head round the door to ask whether I had bought a new instrument.""",
]


class WholeSequence(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=input_ids, use_cache=False).logits


def encode(tokenizer: PreTrainedTokenizerBase, text: str) -> torch.Tensor:
    ids = tokenizer(" ".join(text.split()), return_tensors="pt").input_ids
    assert ids.shape[1] >= LENGTH, f"only {ids.shape[1]} tokens in {text[:30]!r}"
    return ids[:, :LENGTH].contiguous()


def export(out: Path) -> None:
    (out / "calibration").mkdir(parents=True, exist_ok=True)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    ids = encode(tokenizer, INPUT_TEXT)
    save_file({"input_ids": ids}, out / "inputs.safetensors")
    for index, text in enumerate(CALIBRATION_TEXTS):
        save_file({"input_ids": encode(tokenizer, text)}, out / "calibration" / f"sample_{index}.safetensors")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, attn_implementation="eager")
    whole = WholeSequence(model).eval()
    with torch.no_grad():
        np.save(out / "expected_0.npy", whole(ids).numpy())
    program = torch.export.export(whole, (ids,))
    save_program(program, out / "exported.pt2", compress=False)
    save_program(program.run_decompositions(), out / "decomposed.pt2", compress=False)
    np.save(out / "tokens.npy", ids[0].numpy())
    shutil.copyfile(hf_hub_download(MODEL, "tokenizer.json"), out / "tokenizer.json")
    cache = {"batch_size": 1, "max_cache_len": LENGTH}
    config = GenerationConfig(use_cache=True, cache_implementation="static", cache_config=cache)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, generation_config=config).eval()
    save_program(convert_and_export_with_cache(model), out / "decode.pt2", compress=False)
