"""Prints the probabilities that the laya package gives for each record: laya_client.py load|serve MODEL RECORDS."""

import contextlib
import http.client
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import laya

HOST = "127.0.0.1"
MODEL_NAME = "tickets"
STARTUP_TIMEOUT_SECONDS = 600

Predictor = Callable[[Any, Any], Any]


@contextlib.contextmanager
def start_server(model_path: Path) -> Iterator[Predictor]:
    """Runs laya's server as docs/rlcd.md does, on a free port."""
    with socket.create_server((HOST, 0)) as listener:
        port = listener.getsockname()[1]
    settings = {
        "LAYA_HOST": HOST,
        "LAYA_PORT": str(port),
        "LAYA_PRELOAD": "0",
        "LAYA_DEVICE": "cpu",
        "LAYA_EXTRA_MODELS": json.dumps({MODEL_NAME: str(model_path)}),
    }
    command = [sys.executable, "-c", "from laya.serve import main; main()"]
    server = subprocess.Popen(command, env=os.environ | settings, stdout=sys.stderr)

    def post_request(state: Any, questions: Any) -> Any:
        body = json.dumps({"model": MODEL_NAME, "state": state, "questions": questions})
        with contextlib.closing(http.client.HTTPConnection(HOST, port)) as connection:
            connection.request("POST", "/v1/systemone", body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            assert response.status == 200, response.read()
            return json.load(response)

    try:
        deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
        while not is_listening(port):
            assert server.poll() is None and time.monotonic() < deadline, "the server did not start"
            time.sleep(0.2)
        yield post_request
    finally:
        server.terminate()
        server.wait()


def is_listening(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex((HOST, port)) == 0


def list_probabilities(answer: Any) -> list[float]:
    return [1 - answer["noul"], answer["noul"]] if answer["type"] == "noul" else list(answer["probabilities"].values())


def main() -> None:
    mode, model_path, records_path = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
    questions = json.loads((model_path / "questions.json").read_text())
    with contextlib.ExitStack() as stack:
        if mode == "serve":
            predict = stack.enter_context(start_server(model_path))
        else:
            predict = laya.load(str(model_path), device="cpu").predict
        for line in records_path.read_text().splitlines():
            answers = predict(json.loads(line)["state"], questions)["answers"]
            print(json.dumps({name: list_probabilities(answer) for name, answer in answers.items()}))


if __name__ == "__main__":
    main()
