"""A Hugging Face checkpoint as a trained model of the zoo."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tzoo.core.documents import merge
from tzoo.core.errors import TzooError, suggest
from tzoo.core.options import choose, parse
from tzoo.hub import sentence_modules
from tzoo.hub.architectures import ARCHITECTURES
from tzoo.hub.architectures.base import Architecture, Config
from tzoo.hub.checkpoint import Checkpoint
from tzoo.hub.image_processors import read_preprocess
from tzoo.hub.tokenizer_files import read_tokenizer
from tzoo.hub.usage import read_usage
from tzoo.models.base import Family, Model
from tzoo.models.lazy import LazyTensor, Weight
from tzoo.models.metadata import Metadata, Origin, SpecialIds
from tzoo.models.transfer import Trained, Weights, refuse_misfits, skeleton

_MOST_LABELS = 1_000_000
_LANGUAGE_CLASSES = ("ForPreTraining", "WithLMHeadModel")
# Keys of generation_config.json that change no token.
_IDLE = r"_.*|transformers_version|use_cache|cache_.*|output_.*|return_dict.*|(bos|pad)_token_id"
# Older checkpoints keep these in config.json.
_GENERATION = (
    *("do_sample", "temperature", "top_k", "top_p", "num_beams", "length_penalty"),
    *("early_stopping", "no_repeat_ngram_size", "repetition_penalty", "max_length", "min_length"),
    *("max_new_tokens", "min_new_tokens", "typical_p", "num_return_sequences", "bad_words_ids"),
    *("forced_bos_token_id", "forced_eos_token_id", "suppress_tokens", "begin_suppress_tokens"),
    *("encoder_no_repeat_ngram_size", "exponential_decay_length_penalty"),
    *("num_beam_groups", "diversity_penalty"),
)
# Keys of config.json that say how the model is used, and that the weights do not show.
_EXTRAS = (
    *("problem_type", "task_specific_params", "finetuning_task", "prefix"),
    *("sentence_transformers", "sbert_ce_default_activation_function"),
)


def read(name: str, head_chosen: bool = False) -> Trained:
    """Reads a checkpoint. With `head_chosen` an unsupported head is allowed, as it is replaced."""
    checkpoint = Checkpoint(name)
    try:
        return _interpret(checkpoint, head_chosen)
    except (TypeError, ValueError, AttributeError, KeyError, ArithmeticError) as error:
        raise TzooError(
            f"{checkpoint}: one of its JSON files holds a value of the wrong kind ({error}). "
            "Download or restore it again."
        ) from None


def options_from(architecture: Architecture, config: Config, head: str) -> Family:
    options = {**architecture.options(config), "head": architecture.head(head, config)}
    if "classifier" in head:
        options["num_classes"] = len(_labels(config))
    return choose("model", merge({}, options), config.place)


def scores_by_sigmoid(model: Model) -> bool:
    """Whether its one output is a checkpoint's logit, as a reranker's is, and not a quantity."""
    extras = model.origin.extras if model.origin else {}
    as_loaded = model.options.num_classes == 1 and "id2label" in extras and model.task is None
    return as_loaded and extras.get("problem_type") != "regression"


def special_keys(options: Family) -> dict[str, str]:
    """The config key of each of `SpecialIds`."""
    start = "decoder_start_token_id" if len(options.stacks) > 1 else "bos_token_id"
    return {"pad": "pad_token_id", "start": start, "end": "eos_token_id"}


def _interpret(checkpoint: Checkpoint, head_chosen: bool) -> Trained:
    place, values = f"{checkpoint}/config.json", checkpoint.json("config.json")
    architecture, head = _identify(place, values)
    renamed = {own: values[key] for key, own in architecture.synonyms.items() if key in values}
    values = {**architecture.defaults, **values, **renamed}
    config = Config(place, values, lambda name: name in checkpoint.weights)
    if head is None and not head_chosen:
        known = ", ".join(layout.class_name for layout in architecture.heads.values())
        config.refuse("architectures", f"{known}; or choose another head, as with head=none")
    problem = values.get("problem_type") if head == "classifier" and not head_chosen else None
    if problem == "regression" and _labels(config)[1:]:
        supported = "labels, or one number an input; head=classifier gives the bare logits"
        config.refuse("problem_type", supported)
    options = options_from(architecture, config, head or "none")
    extras = {key: values[key] for key in _EXTRAS if values.get(key) is not None}
    if options.num_classes == 1:
        extras["id2label"] = {"0": _labels(config)[0]}
    if sentence_files := sentence_modules.read_files(checkpoint):
        extras[sentence_modules.KEY] = sentence_files
    generation = checkpoint.json("generation_config.json")
    carried: dict[str, Any] = {
        "origin": Origin(
            architecture.model_type,
            {name: architecture.head(name, config) for name in architecture.heads},
            extras,
        ),
        "labels": _labels(config) if (options.num_classes or 0) > 1 else None,
    }
    is_multi_label = values.get("problem_type") == "multi_label_classification"
    if is_multi_label and head == "classifier" and carried["labels"]:
        carried["task"] = {"type": "multi_label"}
    if options.images:
        preprocess = carried["preprocess"] = read_preprocess(checkpoint)
        if preprocess and not options.bounded:  # any size would do, so the processor's holds
            options = options.changed({"image_size": preprocess.size})
    if hasattr(options, "vocab_size"):
        tokenizer = read_tokenizer(checkpoint, architecture, options.length_limit)
        carried["tokenizer"] = tokenizer
        if tokenizer and options.num_classes:  # `transformers` truncates inputs there
            carried["trained_length"] = tokenizer.config.model_max_length
        elif head == "none":
            carried["trained_length"] = sentence_modules.trained_length(sentence_files)
    if not options.images:
        carried["special"], carried["generation"] = _generation(config, generation, options)
    carried |= read_usage(values, options, place)
    reader = partial(_weights, checkpoint, architecture, config, options, head is None)
    return Trained(checkpoint, options, Metadata(**carried), reader)


def _identify(place: str, values: Mapping[str, Any]) -> tuple[Architecture, str | None]:
    """The architecture, and the name of the head if the zoo has it."""
    kind, named = values.get("model_type"), next(iter(values.get("architectures") or ()), None)
    if kind is None and "format" in values:
        raise TzooError(f"{place}: tzoo saved this model. Name its folder without 'hf:'.")
    for architecture in ARCHITECTURES:
        for head, layout in architecture.heads.items():
            if named == layout.class_name and kind in (None, architecture.model_type):
                return architecture, head
    for architecture in ARCHITECTURES:
        if architecture.model_type == kind:
            if named is None:
                return architecture, next(iter(architecture.heads))
            return architecture, "lm" if named.endswith(_LANGUAGE_CLASSES) else None
    known = sorted({architecture.model_type for architecture in ARCHITECTURES})
    raise TzooError(f"{place}: model_type: '{kind}' is no known architecture. {suggest('', known)}")


def _labels(config: Config) -> tuple[str, ...]:
    names = config.get("id2label", {})
    count = len(names) or config.get("num_labels", config.get("_num_labels", 2))
    if count > _MOST_LABELS:
        raise TzooError(
            f"{config.place}: {count:,} labels; at most {_MOST_LABELS:,} are supported."
        )
    return tuple(str(names.get(str(index), f"LABEL_{index}")) for index in range(count))


def _generation(
    config: Config, given: Mapping[str, Any], options: Family
) -> tuple[SpecialIds, dict[str, Any]]:
    """The special ids, and the checkpoint's own defaults for generating."""
    if not given:
        # Such files spell out every default, and the default length is not meant as a limit.
        given = {key: config.get(key) for key in _GENERATION}
        given["max_length"] = None if given["max_length"] == 20 else given["max_length"]
    settings = {key: value for key, value in given.items() if value is not None}
    ids = {role: settings.pop(key, config.get(key)) for role, key in special_keys(options).items()}
    if isinstance(ends := ids["end"], list):
        ids["end"], settings["eos_token_id"] = next(iter(ends), None), ends
    vocabulary = range(options.vocab_size)  # type: ignore[attr-defined]
    ids = {role: index for role, index in ids.items() if index is not None and index in vocabulary}
    kept = {key: value for key, value in settings.items() if not re.fullmatch(_IDLE, key)}
    return parse(SpecialIds, ids, config.place), kept


def _weights(
    checkpoint: Checkpoint,
    architecture: Architecture,
    config: Config,
    options: Family,
    foreign_head: bool,
    wanted: Family,
) -> Weights:
    """The weights under our names, and any that the head of `wanted` can use besides."""
    spelt = {architecture.renamed(name): name for name in checkpoint.weights}
    held = {name: checkpoint.weights[full] for name, full in spelt.items()}
    for alias, name in architecture.aliases.items():
        # Of an output bias's two names, `transformers` computes with the alias. ALBERT's differ.
        if alias in held and (name not in held or name.endswith("bias")):
            held[name] = held[alias]
    unused = {name for name in spelt if not re.fullmatch(architecture.inert, name)}
    faults: dict[str, str] = {}

    def take(ours: str, theirs: tuple[str, ...]) -> Weight:
        unused.difference_update(theirs)
        return LazyTensor(partial(join, ours, theirs), tuple(held[name] for name in theirs))

    def join(ours: str, theirs: tuple[str, ...], *parts: Tensor) -> Tensor:
        try:
            # A copy: a tensor that is mapped from the file is unaligned, and changes with the file.
            return architecture.joined(ours, parts, config)
        except (ValueError, RuntimeError, IndexError):
            refuse_misfits(checkpoint, dict.fromkeys(theirs, "has the wrong shape"))
            raise

    own, head = dict[str, Weight](), options.head.entry().name
    for ours, empty in skeleton(options).state_dict().items():
        theirs = architecture.names(ours, head, config)
        if theirs[0] not in held and re.fullmatch(architecture.optional, theirs[0]):
            own[ours] = torch.zeros(empty.shape)
            continue
        faults |= {name: "is missing" for name in theirs if name not in held}
        if not faults:
            own[ours] = take(ours, theirs)
        unused.difference_update(theirs)
    for alias, name in architecture.aliases.items():
        if alias in unused and torch.equal(held[alias], held[name]):
            unused.remove(alias)
        elif alias in unused and head == "lm":
            faults[spelt[alias]] = f"differs from {name}, to which the config ties it"
    spare, new_head = {}, wanted.head.entry().name
    if new_head != head and new_head in architecture.heads and not foreign_head:
        for ours in (name for name in skeleton(wanted).state_dict() if name.startswith("head.")):
            theirs = architecture.names(ours, new_head, config)
            # Two heads may share a transform, but another task's output layer means nothing here.
            free = unused if ours.startswith("head.output.") else held.keys()
            if theirs and all(name in free for name in theirs):
                spare[ours] = take(ours, theirs)
    for name in sorted(unused):
        outside = foreign_head and not architecture.in_body(name)
        if not (outside or re.fullmatch(architecture.spare, name)):
            faults.setdefault(spelt[name], "has no place in the model")
    refuse_misfits(checkpoint, faults)
    return Weights(own, spare, tuple(spelt[name] for name in sorted(unused)))
