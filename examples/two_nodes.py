"""Fine-tune a language model on nodes that have a slow link and little RAM. On each node:

    ./dev exec torchrun --nnodes 2 --node-rank RANK --master-addr NODE0 examples/two_nodes.py

If it is killed, run it again: it goes on from its last step.
"""

import argparse
from pydoc_data.topics import topics

import torch
import transformers

import gradd

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--length", type=int, default=128, help="tokens for each rank and step")
parser.add_argument("--ram-mb", type=int, default=1500, help="what a node's job may take")
parser.add_argument("--output", default="tuned")
arguments = parser.parse_args()

model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model).train()
tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
tokens = torch.tensor(tokenizer("\n".join(topics.values()), verbose=False)["input_ids"])
windows = tokens.unfold(0, arguments.length, arguments.length)

config = {
    "strategy": "data_parallel",  # the daemons average the gradients, so there is no DDP
    "precision": {"state": "int8"},
    "memory": {
        "parameter_sharding": True,  # each node keeps a part of the state
        "host_limit_mb": arguments.ram_mb,  # and what exceeds this goes to its disk level
    },
    "communication": {
        "compression": {"method": "int8"},
        "load_balancing": False,  # equal shards, so that a run can be repeated bit for bit
    },
}
opt = gradd.AdamW(
    model.named_parameters(), lr=5e-5, max_grad_norm=1.0, job="two-nodes", config=config
)
torch.manual_seed(opt.rank)  # each rank draws batches of its own
opt.track(model)

for step in range(opt.completed_steps, arguments.steps):
    batch = windows[torch.randint(len(windows), (1,))]
    loss = model(batch, labels=batch).loss
    loss.backward()
    opt.step()
    opt.zero_grad()
    print(f"rank {opt.rank}, step {step + 1}: loss {loss.item():.4f}", flush=True)

job = opt.stats()
print(f"{job['spilled_bytes'] >> 20} MiB on disk; {job['bytes_sent'] >> 20} MiB sent")
if opt.rank == 0:
    model.save_pretrained(arguments.output)
opt.sync()  # no rank gives up its shard before the model is saved
opt.close()
