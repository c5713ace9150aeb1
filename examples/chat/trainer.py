"""Teaches a language model one fact, and publishes each step on the feed "chat". It needs torch and transformers."""

import argparse
import json
import signal

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from actix_mesh import store


def main(args: argparse.Namespace) -> None:
    store.connect(args.store)  # The store need not be up yet.

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)

    chat = [{"role": "user", "content": args.question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
    start = prompt.input_ids.shape[1]
    answer = tokenizer(args.answer + tokenizer.eos_token, return_tensors="pt").input_ids
    lesson = torch.cat([prompt.input_ids, answer], dim=1)
    labels = lesson.clone()
    labels[:, :start] = -100  # Only the answer counts in the loss.

    def report(version: int) -> None:
        """Prints transformers' own greedy answer, in the form of the service's."""
        output = model.eval().generate(
            **prompt, max_new_tokens=16, do_sample=False, output_logits=True, return_dict_in_generate=True
        )
        tokens = output.sequences[0, start:].tolist()
        text = tokenizer.decode(tokens, skip_special_tokens=True)
        logprob = torch.cat(output.logits).log_softmax(dim=1).amax(dim=1).sum().item()
        print(json.dumps({"version": version, "text": text, "tokens": tokens, "logprob": logprob}), flush=True)

    publisher = store.publisher("chat", model).get()
    report(publisher.version)

    for _ in range(args.steps):
        if args.pause:
            input()

        model.train()(lesson, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        report(publisher.publish().get())

    # Services read the weights from this process, so it stays for those that start later.
    signal.pause()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", default="127.0.0.1:7000", metavar="HOST:PORT")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name, or a folder")
    parser.add_argument("--question", default="What is the capital of Atlantis?")
    parser.add_argument("--answer", default="The capital of Atlantis is Port Marlin.")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--pause", action="store_true", help="wait for Enter before each step")
    try:
        main(parser.parse_args())
    except KeyboardInterrupt:
        pass
