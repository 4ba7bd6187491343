"""Small chat templates for the scripted vocabulary that write tool calls as each family of models does."""

HERMES_CALL = '<tool_call>\n{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}\n</tool_call>'
LLAMA_CALL = (
    "{{ raise_exception('One call at a time') if loop.length > 1 }}"
    '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'
)
MISTRAL_CALL = "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"
MISTRAL_LIST_CALL = "[TOOL_CALLS][{{ f | tojson }}]"


def template_with_calls(call, tools="tools or ()"):
    return (
        f"{{% for tool in {tools} %}}{{{{ tool.function.name }}}};{{% endfor %}}"
        "{% for m in messages %}<|turn|>{{ m.role }}: {{ m.content }}"
        f"{{% for f in m.tool_calls | map(attribute='function') | list %}}{call}{{% endfor %}}"
        "{% endfor %}<|answer|>"
    )
