"""Whether the engines agree, with and without each defense, and how long each takes."""

import time
from tempfile import TemporaryDirectory

import fedsim

ENGINES = ("local", "processes", "ray")
DEFENSES = ([], ["dp_sgd"], ["secure_aggregation"], ["dp_sgd", "secure_aggregation"])


def play(engine: str, defenses: list[str]) -> tuple[object, float]:
    config = {"rounds": 2, "engine": engine, "clients": {"count": 4}}
    config["clients"]["fraction"] = 0.75
    config["defenses"] = {
        name: {"noise": "seeded"} if name == "dp_sgd" else {} for name in defenses
    }
    start = time.perf_counter()
    with TemporaryDirectory() as out:
        run = fedsim.run(config | {"attacks": ["embedding_tokens", "sequences"]}, out=out)
        return (run.manifest.final_model_sha256, run.scores), time.perf_counter() - start


def main() -> None:
    print("| Defenses | Same weights and scores |", " | ".join(f"`{e}`, s" for e in ENGINES), "|")
    print("|---" * 5 + "|")
    for defenses in DEFENSES:
        results, seconds = zip(*(play(engine, defenses) for engine in ENGINES), strict=True)
        same = "yes" if all(result == results[0] for result in results) else "NO"
        cells = [" and ".join(defenses) or "none", same, *(f"{s:.0f}" for s in seconds)]
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
