"""LoRA with TRL under FedAvg, in the shape of Flower's FlowerTune LLM example."""
