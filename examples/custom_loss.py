"""Train a dictionary with a custom loss and a torch optimizer, on the sparse kernels.

python examples/custom_loss.py configs/sae.yaml runs/custom
dictlearn eval runs/custom
"""

import argparse

import torch

import dictlearn

LEARNING_RATE = 2e-3
SPARSITY_WEIGHT = 1.0


def train_dictionary(config: str, output_directory: str) -> None:
    batches = dictlearn.ActivationIterator(config)
    dictionary = batches.create_dictionary()
    (target_l0,) = batches.config.dictionary.target_l0
    optimizer = torch.optim.Adam(dictionary.parameters(), LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))

    for inputs, targets in batches:  # [tokens, layers, d_model], in the model's own units
        output = dictionary(inputs)
        residual = (output.reconstruction - targets) / dictionary.output_scale[:, None]
        huber_loss = torch.nn.functional.huber_loss(residual, torch.zeros_like(residual))
        sparsity_loss = (output.l0 / target_l0 - 1).square()
        optimizer.zero_grad()
        (huber_loss + SPARSITY_WEIGHT * sparsity_loss).backward()
        optimizer.step()
        schedule.step()
        dictionary.threshold.data.clamp_(min=0)  # A negative threshold would admit negative activations.

    dictionary.save(output_directory)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", help="a YAML file of training settings")
    parser.add_argument("output_directory", help="a new or empty directory")
    train_dictionary(**vars(parser.parse_args()))
