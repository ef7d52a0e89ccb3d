"""Fine-tune GPT-2 in bf16 with Hugging Face's Trainer, in less RAM than torch's AdamW needs.

    ./dev exec python examples/hugging_face.py --output_dir tuned --max_steps 100

It takes any of TrainingArguments. If it is killed, run it again: it goes on from its last step.
Without a GPU, add --length 4 --per_device_train_batch_size 1, which fits in 1,500 MiB.
"""

from pydoc_data.topics import topics

import torch
import transformers

import gradd

MODEL = "openai-community/gpt2"

parser = transformers.HfArgumentParser(transformers.TrainingArguments)  # type: ignore[arg-type]
parser.add_argument("--length", type=int, default=128, help="tokens in a sequence")
args, own = parser.parse_args_into_dataclasses()

model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
tokens = torch.tensor(tokenizer("\n".join(topics.values()), verbose=False)["input_ids"])
data = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, own.length, own.length)]

trainer = gradd.hf.Trainer(model, args, train_dataset=data, job="gpt2")
trainer.train()
trainer.save_model()
trainer.close()  # until now, a crash loses nothing
