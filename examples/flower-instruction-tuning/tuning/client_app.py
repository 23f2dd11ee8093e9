"""A client: a few steps of TRL's trainer a round, on the adapter alone."""

from tempfile import TemporaryDirectory

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from peft import get_peft_model_state_dict, set_peft_model_state_dict
from transformers import AutoTokenizer
from trl import SFTConfig, SFTTrainer

from .task import cosine_rate, get_model, load_data

app = ClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    config, node = context.run_config, context.node_config
    server_round = message.content["config"]["server-round"]
    model, data = get_model(config), load_data(node["partition-id"], node["num-partitions"])
    set_peft_model_state_dict(model, message.content["arrays"].to_torch_state_dict())
    with TemporaryDirectory() as scratch:
        settings = SFTConfig(
            scratch,
            learning_rate=cosine_rate(config, server_round),
            lr_scheduler_type="constant",
            per_device_train_batch_size=config["train.batch-size"],
            gradient_accumulation_steps=config["train.gradient-accumulation-steps"],
            max_steps=config["train.max-steps"],
            seed=server_round,  # or each round would take the same batches
            bf16=torch.cuda.is_available(),
            save_strategy="no",
            report_to="none",
        )
        tokenizer = AutoTokenizer.from_pretrained(config["model.name"])
        trainer = SFTTrainer(model, settings, train_dataset=data, processing_class=tokenizer)
        loss = trainer.train().training_loss
    metrics = MetricRecord({"train_loss": loss, "num-examples": len(data)})
    adapter = ArrayRecord(get_peft_model_state_dict(model))
    return Message(RecordDict({"arrays": adapter, "metrics": metrics}), reply_to=message)
