"""Chat templates for models that have none."""

_TURNS = """\
{{- bos_token if bos_token and bos_token != eos_token else '' }}
{%- if tools %}
{{- OPEN + 'tools' + CONTENT }}
{%- for tool in tools %}{{ tool | tojson }}{{ '' if loop.last else '\\n' }}{% endfor %}
{{- CLOSE + '\\n' }}
{%- endif %}
{%- for message in messages %}
{{- OPEN + message.role + CONTENT }}
{%- if message.reasoning_content %}{{ '<think>\\n' + message.reasoning_content + '\\n</think>\\n\\n' }}{% endif %}
{{- message.content or '' }}
{%- for call in message.tool_calls or [] %}
{{- '<tool_call>' + {'name': call.function.name, 'arguments': call.function.arguments} | tojson + '</tool_call>' }}
{%- endfor %}
{{- (END if message.role == 'assistant' else CLOSE) + '\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ OPEN + 'assistant' + CONTENT }}{% endif %}
"""


def _template(**parts: str) -> str:
    text = _TURNS
    for name, expression in parts.items():
        text = text.replace(name, expression)
    return text


# It needs no new token, and a reply ends with the one at which the model already stops. So it suits LoRA too.
PLAIN_TEMPLATE = _template(OPEN="'### '", CONTENT="':\\n'", CLOSE="'\\n'", END="(eos_token or '')")
CHATML_TEMPLATE = _template(OPEN="'<|im_start|>'", CONTENT="'\\n'", CLOSE="'<|im_end|>'", END="'<|im_end|>'")
CHATML_TOKENS = ("<|im_start|>", "<|im_end|>")
