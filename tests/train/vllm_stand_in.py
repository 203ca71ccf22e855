"""A stand-in for vLLM and its server, with the real one's traps. test_vllm_runs.py holds both to the same tests."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers
from safetensors.torch import load_file

HEAD = "lm_head.weight"
distributed = SimpleNamespace(destroy_model_parallel=lambda: None)


def SamplingParams(**parameters):
    return parameters


class LLM:
    """It reads checkpoint names only, keeps its head apart from the embedding, and never forgets a prefix by itself."""

    def __init__(self, model, *, load_format="auto", logprobs_mode="raw_logprobs", max_model_len=-1, **options):
        self.config = transformers.AutoConfig.from_pretrained(model, tie_word_embeddings=False)
        self.defaults = transformers.GenerationConfig.from_pretrained(model).to_diff_dict()
        self.processed, self.options = logprobs_mode == "processed_logprobs", options
        context = self.config.max_position_embeddings if max_model_len == -1 else max_model_len
        self.model_config = SimpleNamespace(max_model_len=context)
        self.llm_engine = SimpleNamespace(engine_core=None, model_executor=SimpleNamespace(shutdown=self._discard))
        self.weights, self.prefixes, self.asleep = load_file(Path(model, "model.safetensors")), {}, set()
        self.weights.setdefault(HEAD, self.weights["model.embed_tokens.weight"])
        self.reload_weights([])
        if load_format == "dummy":
            self._discard()

    def sleep(self, level):
        assert not self.asleep
        self.asleep = {"weights", "kv_cache"}
        self._discard()

    def wake_up(self, tags=("weights", "kv_cache")):
        self.asleep -= set(tags)

    def reset_prefix_cache(self):
        self.prefixes.clear()
        return True

    def collective_rpc(self, method, kwargs):
        getattr(self, method)(**kwargs)

    def reload_weights(self, weights_iterator=None, weights_path=None):
        assert "weights" not in self.asleep
        if weights_path:
            weights_iterator = [pair for path in Path(weights_path).iterdir() for pair in load_file(path).items()]
        self.weights |= {name: weight.clone() for name, weight in weights_iterator if name in self.weights}
        kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(self.config)]
        self.module = kind.from_pretrained(None, config=self.config, state_dict=self.weights, dtype=torch.float32)

    def generate(self, inputs, options, use_tqdm):
        outputs = [self.answer(item["prompt_token_ids"], given) for item, given in zip(inputs, options, strict=True)]
        return [SimpleNamespace(outputs=[output]) for output in outputs]

    @torch.no_grad()
    def answer(self, prompt, given):
        assert not self.asleep
        given = self.defaults | given
        generator, ids, steps = torch.Generator().manual_seed(given.get("seed", 0)), [], []
        stops = [*given.get("stop_token_ids", []), *([] if given.get("ignore_eos") else [self.config.eos_token_id])]
        while len(ids) < given["max_tokens"] and not (ids and ids[-1] in stops):
            if (key := (*prompt, *ids)) not in self.prefixes:
                self.prefixes[key] = self.module(torch.tensor([key])).logits[0, -1]
            logits = self.prefixes[key].clone()
            for token, bias in (given.get("logit_bias") or {}).items():
                logits[int(token)] += bias
            if allowed := given.get("allowed_token_ids"):
                logits[[token not in allowed for token in range(len(logits))]] = -torch.inf
            if top_k := (given.get("top_k") if given["temperature"] else 1):
                logits[logits < logits.topk(top_k).values[-1]] = -torch.inf
            logits /= given["temperature"] or 1
            ids.append(token := torch.multinomial(logits.softmax(-1), 1, generator=generator).item())
            logprobs = (logits if self.processed else self.prefixes[key]).log_softmax(-1)
            steps.append({token: SimpleNamespace(logprob=logprobs[token].item())})
        return SimpleNamespace(token_ids=ids, logprobs=steps)

    @torch.no_grad()
    def prompt_logprobs(self, prompt, k):
        rows = self.module(torch.tensor([prompt])).logits[0, :-1].log_softmax(-1)
        listed = ([token, *row.topk(k).indices.tolist()] for token, row in zip(prompt[1:], rows, strict=True))
        return [None, *({t: {"logprob": row[t].item()} for t in ids} for ids, row in zip(listed, rows, strict=True))]

    def _discard(self):
        self.weights = {name: torch.zeros_like(weight) for name, weight in self.weights.items()}


class Server(ThreadingHTTPServer):
    """On loopback. `overrides` maps a path to the status and the answer that it gives in place of its own."""

    request_queue_size = 128

    def __init__(self, model, **options):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.name = f"http://127.0.0.1:{self.server_port}/v1", model
        self.llm, self.tokenizer = LLM(model, **options), transformers.AutoTokenizer.from_pretrained(model)
        self.overrides, self.keys, self.lock = {}, set(), threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def answer(self, path, body):
        llm = self.llm
        if path == "/v1/models":
            return 200, {"data": [{"id": self.name, "root": self.name, **vars(llm.model_config)}]}
        if path == "/tokenize":
            return 200, {"tokens": self.tokenizer.encode(body["prompt"], add_special_tokens=False)}
        if path == "/reset_prefix_cache":
            return 200, {"success": llm.reset_prefix_cache()}
        if path == "/collective_rpc":
            return 200, {"results": [llm.collective_rpc(**body)]}
        if (k := body.get("prompt_logprobs")) is not None:
            if k > (most := llm.options.get("max_logprobs", 20)):
                return 400, {"error": {"message": f"{k} is greater than max allowed: {most}"}}
            return 200, {"choices": [{"prompt_logprobs": llm.prompt_logprobs(body["prompt"], k)}]}
        output = llm.answer(body["prompt"], body)
        logprobs = {"token_logprobs": [entry.logprob for step in output.logprobs for entry in step.values()]}
        return 200, {"choices": [{"token_ids": output.token_ids, "logprobs": logprobs, "finish_reason": "stop"}]}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, sent = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with server.lock:
            server.keys.add(self.headers["Authorization"])
            status, answer = server.overrides.get(self.path) or server.answer(self.path, json.loads(sent or "{}"))
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass
