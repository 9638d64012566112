"""A tiny chat checkpoint, templates in the styles of published ones, and conversations."""

import json

import transformers
from tokenizers import processors

from tests.hub.checkpoints import tiny
from tests.hub.vocabularies import byte_pairs

_TURNS = "{% for m in messages %}<turn>{{ m.role }}\n{{ CONTENT }}<end>\n{% endfor %}"
_ASKS = "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
CHATML = _TURNS.replace("CONTENT", "m.content") + _ASKS
TEMPLATES = {
    "chatml": CHATML,
    # Gemma and Llama 3: a start token, and trimmed texts.
    "trimming": "{{ bos_token }}" + _TURNS.replace("CONTENT", "m.content | trim") + _ASKS,
    # Phi-3: one more token ends a whole conversation.
    "closing": CHATML + "{% if not add_generation_prompt %}{{ eos_token }}{% endif %}",
    # Mistral: no prompt for the answer, and the system prompt moves to the last question.
    "moving": "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST]"
    "{{ messages[0].content + '\n\n' if loop.last and messages[0].role == 'system' }}"
    "{{ m.content }}[/INST]{% else %}{{ m.content }}<end>{% endif %}{% endfor %}",
    # R1: the prompt opens a thought, which no stored answer has.
    "thinking": CHATML + "{% if add_generation_prompt %}<think>\n{% endif %}",
    "marked": "{% for m in messages %}<turn>{{ m.role | tojson }}\n{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<end>{% endgeneration %}{% continue %}{% endif %}"
    "{% set n = namespace(a=dict(b=m.content)) %}{{ n.a.b }}<end>{% endfor %}"
    '{% if add_generation_prompt %}<turn>"assistant"\n{% endif %}',
}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


SYSTEM = {"role": "system", "content": "be a cat"}
CHATS = [
    [user("hello world"), assistant("the cat sat")],
    [SYSTEM, user("is it big?"), assistant("it is not"), user("and 未来?"), assistant("new 🙂")],
    [user("a dog"), assistant("ran to\n\nparis"), user("hello"), assistant("hello"), user("so")],
]


def write_chats(file, chats):
    file.write_text("".join(json.dumps({"messages": each}) + "\n" for each in chats))
    return str(file)


def chat_tokenizer(template=CHATML, **settings):
    """As in many checkpoints, its end token is not the one that ends a turn."""
    backend = byte_pairs(["<pad>", "<bos>", "<eos>", "<turn>", "<end>"])
    backend.post_processor = processors.TemplateProcessing("<bos> $A", None, [("<bos>", 1)])
    roles = {"pad_token": "<pad>", "bos_token": "<bos>", "eos_token": "<eos>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=template, **roles, **settings
    )


def chat_checkpoint(folder, template=CHATML, positions=200, **settings):
    """Returns the model and the tokenizer of `transformers`."""
    tokenizer = chat_tokenizer(template, **settings)
    tokenizer.save_pretrained(folder)
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": positions}
    return tiny("LlamaForCausalLM", folder, **sizes), tokenizer


def answers_by_hand(tokenizer, chat, end="<end>"):
    """The ids of `transformers`, and as labels those of each answer with its end token."""
    text = tokenizer.apply_chat_template(chat, tokenize=False)
    found = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    labels, at = [-100] * len(found.input_ids), 0
    for message in (each for each in chat if each["role"] != "system"):
        at = text.index(message["content"], at) + len(message["content"])
        if message["role"] == "assistant":
            start, stop = at - len(message["content"]), text.index(end, at) + len(end)
            for place, (a, b) in enumerate(found.offset_mapping):
                if b > start and a < stop:
                    labels[place] = found.input_ids[place]
    assert found.input_ids == tokenizer.apply_chat_template(chat)["input_ids"]
    return found.input_ids, labels
