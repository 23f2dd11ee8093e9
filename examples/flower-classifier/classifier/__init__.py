"""An encoder classifier under FedAvg, in the shape of Flower's Hugging Face quickstart."""
