"""A tzoo decoder as a model of the harness."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from lm_eval.api.model import TemplateLM
from lm_eval.defaults import DEFAULT_MAX_GEN_TOKS, DEFAULT_OTHER_SEED
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text

from tzoo.core.errors import TzooError
from tzoo.data.cache import progress
from tzoo.data.sentences import model_inputs
from tzoo.decoding import sampling
from tzoo.decoding.generate import Decoding, write
from tzoo.decoding.likelihood import Likelihood, likelihoods
from tzoo.decoding.options import Generation
from tzoo.decoding.prompts import Prompts
from tzoo.models.base import Model

_BATCH_SIZE, _BATCH_TOKENS = 32, 2**15

_Pair = tuple[list[int], list[int]]


def require_decoder(model: Model, max_length: int | None = None) -> None:
    """The model may be an outline."""
    options = model.options
    if options.interface != "decoder" or model.predicts != "tokens":
        raise TzooError(
            f"benchmarks: they score a decoder with the head 'lm', not a '{options.entry().name}' "
            f"with the head '{options.head.entry().name}'. Remove them."
        )
    if model.tokenizer is None:
        raise TzooError("benchmarks: they are text, and this model has no tokenizer.")
    if max_length and max_length > (options.length_limit or max_length):
        raise TzooError(
            f"benchmarks: max_length: this model's positions end at {options.length_limit}."
            " Lower it."
        )


class HarnessModel(TemplateLM):
    """Pass it as the `model` of `lm_eval.simple_evaluate`. It runs where the weights are."""

    def __init__(self, model: Model, max_length: int | None = None) -> None:
        super().__init__()
        require_decoder(model, max_length)
        assert model.tokenizer
        self.model, self.reader = model, model.tokenizer
        self.max_length = max_length or model.reading_length
        self.before = list(self.reader.frame().before)
        self.requests = 0
        self.cut = 0
        """The requests that lost the start of their context."""
        self.unknown = 0
        """The requests with text that the vocabulary cannot spell."""

    @property
    def eot_token_id(self) -> Any:
        return self.model.special.end

    @property
    def prefix_token_id(self) -> int:
        """What a text is predicted from if it has no context."""
        known = self.model.special.start, self.model.special.end, *self.reader.encode("\n")
        return next((it for it in known if it is not None), 0)

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        ids = self.reader.encode(string, framed=False)
        bare = add_special_tokens is False or ids[: len(self.before)] == self.before
        return ids if bare else self.before + ids

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = True) -> list[Any]:
        def answer(task: str, some: list[Any]) -> list[Likelihood]:
            pairs = [self._pair(*request.args) for request in some]
            self.cut += sum(len(a) + len(b) > self.max_length + 1 for a, b in pairs)
            return self._score(task, pairs)

        return self._by_task(requests, answer)

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = True) -> list[float]:
        def answer(task: str, some: list[Any]) -> list[float]:
            pairs = [self._pair("", request.args[0]) for request in some]
            return [it.log_probability for it in self._score(task, pairs)]

        return self._by_task(requests, answer)

    def generate_until(self, requests: list[Any], disable_tqdm: bool = True) -> list[str]:
        return self._by_task(requests, self._write, lambda request: repr(request.args[1]))

    def generation(self, task: str, settings: dict[str, Any]) -> tuple[Generation, list[str]]:
        """A task's `generation_kwargs` as options, and the texts that end an answer."""
        given: dict[str, Any] = dict(normalize_gen_kwargs(settings, DEFAULT_MAX_GEN_TOKS))
        stops = [it for it in given.pop("until") if it]
        given["max_new_tokens"] = given.pop("max_gen_toks")
        if not (given["do_sample"] and given.get("temperature", 1)):
            given |= dict.fromkeys(("temperature", "top_k", "top_p")) | {"do_sample": False}
        fixed = {"seed": DEFAULT_OTHER_SEED, "num_return_sequences": 1, "context": self.max_length}
        try:
            return Generation.over(self.model.generation, given | fixed), stops
        except TzooError as error:
            raise TzooError(f"benchmarks: {task}: generation_kwargs: {error}") from None

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[Any]:
        return likelihoods(self.model, [request[1:] for request in requests], self.max_length)

    def _by_task(
        self,
        requests: list[Any],
        answer: Callable[[str, list[Any]], Sequence[Any]],
        kind: Callable[[Any], str] = lambda _: "",
    ) -> list[Any]:
        """One task at a time, as its requests may begin with the same description and examples."""
        groups, answers = defaultdict(list), dict[int, Any]()
        for index, request in enumerate(requests):
            groups[request.task_name, kind(request)].append(index)
        for (task, _), places in groups.items():
            self.requests += len(places)
            answers.update(zip(places, answer(task, [requests[it] for it in places]), strict=True))
        return [answers[index] for index in range(len(requests))]

    def _pair(self, context: str, continuation: str) -> _Pair:
        if context:
            before, scored = self._encode_pair(context, continuation)
            return before or [self.prefix_token_id], scored
        scored, first = self.tok_encode(continuation, False), [self.prefix_token_id]
        spelt = scored[:1] == first and first[0] in self.reader.special_ids
        return first, scored[1:] if spelt else scored

    def _score(self, task: str, pairs: list[_Pair]) -> list[Likelihood]:
        self.unknown += sum(self.reader.unknown_id in a + b for a, b in pairs)
        with progress(f"Scoring {task}", sum(len(scored) for _, scored in pairs)) as advance:
            return likelihoods(self.model, pairs, self.max_length, advance)

    def _write(self, task: str, requests: list[Any]) -> list[str]:
        options, stops = self.generation(task, requests[0].args[1])
        most = options.max_new_tokens or DEFAULT_MAX_GEN_TOKS
        # A model that cannot even hold the answer forgets the oldest tokens as it writes.
        room = self.max_length - most if most < self.max_length else self.max_length // 2
        contexts = [self.tok_encode(it.args[0]) or [self.prefix_token_id] for it in requests]
        self.cut += sum(len(it) > room for it in contexts)
        self.unknown += sum(self.reader.unknown_id in it for it in contexts)
        contexts, texts = [it[-room:] for it in contexts], dict[int, str]()
        drawn: Counter[tuple[int, ...]] = Counter()
        with progress(f"Answering {task}", len(contexts)) as advance:
            for batch in _batches(contexts):
                inputs = model_inputs([contexts[index] for index in batch], 0)
                prompts = Prompts.of(
                    self.model, inputs["input_ids"], inputs["attention_mask"], options
                )
                written = self._until(replace(prompts, drawn=drawn), options, stops)
                texts.update(zip(batch, map(self.reader.decode, written), strict=True))
                advance(len(batch))
        return [postprocess_generated_text(texts[it], stops, None) for it in range(len(texts))]

    def _until(self, prompts: Prompts, options: Generation, stops: list[str]) -> list[list[int]]:
        """Each row's new tokens, up to the one that completes a stop."""
        if options.beams > 1:
            return write(self.model, prompts, options, None)
        written: list[list[int]] = [[] for _ in prompts.limits]
        stopped: set[int] = set()
        with Decoding(self.model).running():
            for step in sampling.steps(self.model, prompts, options, stopped=stopped):
                for row, token in step.items():
                    written[row].append(token)
                    text = self.reader.decode(written[row])
                    if any(stop in text for stop in stops):
                        stopped.add(row)
        return written


def _batches(contexts: list[list[int]]) -> Iterator[list[int]]:
    order = sorted(range(len(contexts)), key=lambda index: -len(contexts[index]))
    while order:
        size = min(_BATCH_SIZE, max(_BATCH_TOKENS // len(contexts[order[0]]), 1))
        yield order[:size]
        order = order[size:]
