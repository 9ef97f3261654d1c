"""Templates render as jinja2 does under Transformers, within limits, and no message can spell a control token."""

import datetime
import functools
import itertools
import json
import re

import jinja2.ext
import jinja2.sandbox
import pytest
from cotan import Error, ErrorKind, Message, load_tokenizer
from tiny_tokenizers import FAMILIES, write_folder

MESSAGES = [
    {"role": "system", "content": "  Be brief.\n"},
    {"role": "user", "content": 'Größe of "it\'s" <b>\\ 東京 👍?\t\x01'},
    {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nLarge."},
    {"role": "user", "content": "a,b,,c  d"},
]
VARIABLES = {
    "tools": [{"name": "f", "parameters": {"items": [], "z": None, "é": 1.5, "a": {"b": True, "c": {}}}}],
    "text": MESSAGES[1]["content"],
    "numbers": [3, 1, 2],
}


class Generation(jinja2.ext.Extension):
    tags = frozenset({"generation"})

    def parse(self, parser):
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(["name:endgeneration"], drop_needle=True))


def render_with_jinja2(source, messages, **variables):
    def tojson(value, ensure_ascii=False, indent=None, separators=None, sort_keys=False):
        return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = tojson
    defaults = {"tools": None, "documents": None, "add_generation_prompt": True}
    return environment.from_string(source).render(messages=messages, **(defaults | variables))


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    """family(name) gives cotan's tokenizer and the library's."""

    @functools.cache
    def load(name):
        oracle = FAMILIES[name]()
        return load_tokenizer(write_folder(tmp_path_factory.mktemp(name), oracle)), oracle

    return load


@pytest.fixture
def render(family):
    return lambda source, messages=MESSAGES: (
        family("llama2")[0].with_chat_template(source).render_chat(messages, variables=VARIABLES)
    )


# With a semicolon or a line break between two.
LISTED = r"""
1 + 2 * 3 ** 2 ; 7 // -2 ; -7 % 3 ; 7 / 2 ; 7.5 // 2 ; -7.5 % 2 ; 2 ** -1 ; 2 ** 3 ** 2 ; -2 ** 2 ; +true ; 1_000
(-1) ** 99 ; 1.0 ; 1e16 ; 1e-5 ; 0.0001 ; 0.1 + 0.2 ; 123456789012345.0 ; -0.0 ; 1 == 1.0 == true ; 1 < 2 < 2
[1, 2] < [1, 3] ; 'a' >= 'B' ; 0 or '' or 'x' ; 1 and [] ; not 1 == 2 ; 1 if 0 else 2 if 0 else 3 ; (1 if 0) is defined
'a' ~ 1 ~ none ~ nothing ~ [1] ; 'a' 'b' "c" ; '\n\t\\\'\x41\u00e9\U0001F44D\101' ; 'ab' * 2 ; 2 * [1] ; 'a' * -1
[1] + [2] ; (1,) + (2, 3) ; (1,) ; () ; 1, 2 ; [text, "it's", none, true, 1.5, nothing, '\xa0\x7f']
{'a': {'b': 1}, 1: 2, 'a': 3} ; messages ; tools ; documents ; [1] == (1,) ; 'ß' in text ; 2 not in numbers
'role' in messages[0] ; 'x' in nothing ; {'a': 1, 'b': 2} == {'b': 2, 'a': 1} ; nothing == nothing ; text[2] ; text[-4]
text[99] ; text[2:5] ; text[::-2] ; text[-99:99] ; text[5:2] ; numbers[1:] ; numbers[::-1] ; numbers[2:0:-1]
numbers[-1] ; numbers.0 ; numbers[3] is defined ; messages[0].role ; messages[0]['nothing'] ; messages[0].role.x
none.x ; none['x'] ; tools[0].parameters['items'] ; tools[0].parameters.items is callable ; messages[0].get('x')
messages[0].get('x', 1) ; messages[0].keys()|list ; messages[0].values()|list ; messages[0].items()|list
numbers.index(2) ; numbers.count(5) ; text.strip() ; text.lstrip('Gör') ; text.rstrip('\x01\t') ; ' \x1c\xa0a '.strip()
text.upper() ; 'ΟΔΟΣ İ'.lower() ; text.title() ; 'hELLO wORLD'.capitalize() ; text.split() ; ' a  b c '.split(none, 1)
' a  b c '.rsplit(none, 1) ; ''.split() ; ''.split(',') ; 'a,b,,c'.split(',') ; 'a,b,c'.split(',', maxsplit=1)
'aaa'.rsplit('aa', 1) ; 'a\r\nb\n\nc\n'.splitlines() ; 'a\nb'.splitlines(true) ; text.startswith(('x', 'Gr'))
text.endswith('x') ; text.replace('e', '__') ; 'aéc'.replace('', '-') ; 'aaa'.replace('a', '', 2) ; text.find('of')
text.rfind('"') ; text.find('#') ; text.index('e') ; 'aaaa'.count('aa') ; 'a=b=c'.partition('=') ; 'a'.partition('=')
'abc'.removeprefix('a') ; 'abc'.removesuffix('x') ; '-'.join(['a', 'b']) ; '12'.isdigit() ; ''.isspace()
'{} {{}} {}'.format(1, 'a') ; '{1}{0}{x}'.format(1, 2, x=3) ; '%s: %d%%' % ('a', 2.5) ; '%s' % [1] ; '<%s>'|format(text)
text|length ; nothing|length ; messages[0]|count ; ' a '|trim ; 'xax'|trim('x') ; none|trim ; nothing|trim
1|string + 'a' ; -1|abs ; nothing|default('a') ; none|default('a') ; ''|d('a', true) ; text|upper ; "a-b (c it's"|title
'aB'|capitalize ; 121|replace(1, 3) ; 'a\nb\n\nc\n'|indent ; 'a\n\nb'|indent(2, true, true)
'a\nb'|indent('> ', first=true) ; text|e ; '<'|safe + '<' ; '<' ~ '<'|safe ; ' 12 '|int ; '1.9'|int ; 'x'|int(7)
none|int ; true|int ; '1e3'|float ; 2.5|round ; 2.675|round(2) ; 2.11|round(1, 'ceil') ; 3|round ; tools|tojson
tools|tojson(indent=2) ; text|tojson ; text|tojson(true) ; tools|tojson(separators=(',', ':'), sort_keys=true)
{1: (), none: 1e100}|tojson(indent='\t') ; 'añ'|list ; messages[0]|list ; messages[0]|items|list ; nothing|items|list
nothing|list ; numbers|first ; text|last ; []|first is defined ; numbers|reverse|list ; text|reverse
numbers|join(', ') ; numbers|sum ; messages|join('|', attribute='role') ; numbers|sort
['b', 'A', 'a']|sort(reverse=true) ; messages|sort(attribute='role')|first ; {'b': 1, 'C': 0, 'a': 2}|dictsort
{'b': 1, 'a': 2}|dictsort(by='value') ; numbers|min ; ['a', 'B']|max ; ['a', 'A', 'b']|unique|list
messages|map(attribute='role')|list ; messages|map(attribute='x', default=0)|list
[' a']|map('trim')|map('replace', 'a', 'b')|list ; tools|map(attribute='parameters.a.b')|list
numbers|select('odd')|list ; [0, 1]|reject|list ; numbers|select('gt', 1)|first
messages|selectattr('role', 'equalto', 'user')|list|length
messages|rejectattr('role', 'in', ['user'])|map(attribute='role')|join ; messages|selectattr('x')|list
none|selectattr('x')|list ; 1 if []|select else 0 ; messages|selectattr('x', 'undefined')|list|count ; range(3)|list
range(5, 0, -2)|list ; range(2, 4)[1] ; range(0)|length ; dict(a=1) ; dict([('a', 1)], b=2) ; namespace(a=1).a
6 is divisibleby 3 ; 6 is divisibleby(4) ; 1 is not even ; 1 is in numbers ; 1 is eq 1 and 2 is ne 2 ; 0 is sameas false
'a1' is lower ; bos_token + eos_token ; pad_token is defined ; add_generation_prompt
"""
EXPRESSIONS = [f"{{{{ {expression} }}}}" for expression in re.split(" ; |\n", LISTED.strip())]
KINDS = "defined none string mapping iterable sequence number integer float boolean true false callable"

TEMPLATES = [
    *(
        f"{{{{ [nothing, none, true, false, 1, 1.5, 'a', [], {{}}, {{}}.keys()]|select('{kind}')|list|length }}}}"
        for kind in KINDS.split()
    ),
    "{% for m in messages %}{{ loop.index }}{{ loop.index0 }}{{ loop.revindex }}{{ loop.revindex0 }}{{ loop.first }}"
    "{{ loop.last }}{{ loop.length }}{{ loop.previtem }}{{ loop.nextitem }}{{ loop.cycle('a', 'b') }}{% endfor %}",
    "{% for n in numbers if n > 1 %}{{ n }}/{{ loop.length }}{% else %}none{% endfor %}",
    "{% for n in nothing %}a{% else %}b{% endfor %}{% for c in 'añ' %}{{ c }},{% endfor %}",
    "{% for n in numbers %}{% break %}{% else %}b{% endfor %}",
    "{% for k, (a, b) in {'x': (1, 2)}.items() %}{{ k }}{{ a }}{{ b }}{% endfor %}{% set a, b = 1, 2 %}{{ b }}",
    "{% for n in range(9) %}{% if n is odd %}{% continue %}{% elif n > 5 %}{% break %}{% endif %}{{ n }}{% endfor %}",
    "{% for a in 'ab' %}{% for b in range(loop.index) %}{{ loop.index }}{% endfor %}{{ loop.index }}{% endfor %}",
    "{% set x = 0 %}{% for n in numbers %}{{ x }}{% set x = n %}{{ x }}{% endfor %}{{ x }}{{ n }}",
    "{% if true %}{% set x = 1 %}{% endif %}{{ x }}{% set messages = messages[1:] %}{{ messages|length }}",
    "{% set s = namespace(on=true) %}{% for n in numbers if s.on %}{{ n }}{% set s.on = n > 1 %}{% endfor %}",
    "{% set s = namespace() %}{% set s.me = s %}{% set s.x = 2 %}{{ s.me.me.x }}{{ s.y is defined }}",
    "{% set odd = numbers|select('odd') %}{{ odd|first }}{{ odd|list }}{{ odd|list }}",
    "{% set x %} a{% set y = 1 %} {% endset %}[{{ x }}{{ y }}]{% set x | trim | upper %} b {% endset %}{{ x }}",
    "{% filter upper|replace('A', 'x') %}a{{ text }}{% endfilter %}{% generation %}b{% endgeneration %}",
    "{% macro f(a, b=a ~ '!', c=none) %}{{ a }}{{ b }}{{ c }}{{ later }}{% endmacro %}{% set later = 1 %}"
    "{{ f(1) }}{{ f(c=3, a=2)|length }}{{ f() }}{% for later in 'x' %}{{ f(0, 0) }}{% endfor %}",
    "{% macro down(n) %}{{ n }}{% if n %}{{ down(n - 1) }}{% endif %}{% endmacro %}{{ down(30) }}",
    "{% if false %}{{ 1|no_such_filter }}{% endif %}{{ {'a': {'b': 1}}}}{{ '}}' }}{ {#{{#}",
    "a\r\nb\rc\n\n",
    " {% raw %}\n{{ a }} {% if %}\n  {% endraw %}\nb {%- raw -%} c {%- endraw -%} d",
]


def test_expressions_give_what_jinja2_gives(render):
    for source in EXPRESSIONS:
        expected = render_with_jinja2(source, MESSAGES, bos_token="<s>", eos_token="</s>", **VARIABLES)
        assert render(source) == expected, source


@pytest.mark.parametrize("source", TEMPLATES)
def test_statements_give_what_jinja2_gives(render, source):
    assert render(source) == render_with_jinja2(source, MESSAGES, **VARIABLES)


@pytest.mark.parametrize("tag", ["{%< set x = 1 >%}", "{#< note >#}", "{{< 1 >}}"])
def test_white_space_round_tags_goes_as_in_jinja2(render, tag):
    for opening, closing in itertools.product(["", "-", "+"], ["", "-"] + ["+"] * (tag[1] != "{")):
        marked = tag.replace("<", opening).replace(">", closing)
        source = marked.join([" ", " \t", "\n  ", "\n\n a ", "", " \n\u00a0", "\n", "\n"])
        assert render(source) == render_with_jinja2(source, MESSAGES), marked


def test_the_date_is_todays(render):
    days = [datetime.datetime.now().astimezone() + datetime.timedelta(hours=hours) for hours in (0, 1)]
    assert render("{{ strftime_now('%d %b %Y') }}") in [day.strftime("%d %b %Y") for day in days]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("\n\n{{ raise_exception('Roles must alternate') }}", "chat template: line 3: Roles must alternate"),
        ("{{ nothing.x }}", '"nothing" is undefined'),
        ("{{ 'a' + messages[0].name }}", 'a dict has no "name"'),
        ("{{ 'a' + 1 }}", "does not take a string and an integer"),
        ("{{ 1 // 0 }}", "divides by zero"),
        ("{{ numbers.append(1) }}", 'a list has no "append"'),
        ("{{ ''.__class__.__mro__ }}", 'has no "__class__"'),
        ("{{ numbers|select|length }}", "a generator has no length"),
        ("{{ 'a'|trim(nope=1) }}", '"trim" does not take "nope"'),
        ("{{ 1|wordwrap }}", 'lacks the filter "wordwrap"'),
        ("{{ 1 is prime }}", 'lacks the test "prime"'),
        ("{% include 'other' %}", 'lacks the tag "include"'),
        ("{% if 1 %}\n{% endfor %}", 'line 2: "endfor" belongs to no open tag'),
        ("{% for x in y %}", '"endfor" is expected'),
        ("{% break %}", "outside a loop"),
        ("{{ 'a }}", "a string is not closed"),
        ("{{ 1 + }}", "an expression is expected"),
    ],
)
def test_a_fault_is_named(render, source, message):
    with pytest.raises(Error, match=message):
        render(source)


def repeating(statement):
    return f"{{% set s = namespace(x='a', y=[]) %}}{{% for i in range(99999) %}}{statement}{{% endfor %}}"


@pytest.mark.parametrize(
    "source",
    [
        repeating("{% for j in range(99999) %}{% endfor %}"),
        repeating("{% set s.x = s.x + s.x %}"),
        repeating("{% set s.y = [s.y] %}"),
        repeating("{% set s.y = [s.y, s.y] %}"),
        repeating("{{ 'a' * 99999 }}"),
        repeating("{% set x = ('ab' * 9 * 999)|upper|tojson %}"),
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(40) }}",
        "{{ 'a' * 10 ** 12 }}",
        "{{ range(10 ** 9)|length }}",
        "{{ ('a' * 99999).replace('a', 'a' * 99999) }}",
        "{{ range(99999)|join('a' * 99999) }}",
        "{{ range(99999)|unique|list }}",
        "{{ [[1]]|tojson(indent=10 ** 10) }}",
        "{{ " + "(" * 9999 + ")" * 9999 + " }}",
        "{{ 1" + "+1" * 9999 + " }}",
        "{% if 1 %}" * 9999,
    ],
    ids=lambda source: source[-50:],
)
def test_a_template_that_loops_or_explodes_meets_a_limit(render, source):
    with pytest.raises(Error, match="limit") as caught:
        render(source)
    assert caught.value.kind == ErrorKind.Unsupported


def test_a_long_conversation_is_within_the_limits(render):
    source = (
        "{% set s = namespace(all='') %}{% for m in messages %}{% for other in messages[loop.index:] %}"
        "{% if other.role == 'tool' %}!{% endif %}{% endfor %}"
        "{% set s.all = s.all + m.content %}{% endfor %}{{ s.all }}"
    )
    assert render(source, [Message("user", "x" * 200)] * 700) == "x" * 140_000


CHAT_ML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if tools %}<tool_call>{{ tools[0] }}{% endif %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CHATS = {
    "qwen": CHAT_ML + "{% if false %}<think></think>{% endif %}",
    "smollm2": CHAT_ML,
    "mistral": "<s>{% for m in messages %}[INST] {{ m.content|trim }}[/INST]{% endfor %}",
    "phi3": "{% for m in messages %}{{ '<|' + m.role + '|>\n' + m.content }}<|end|>\n{% endfor %}",
    "gemma": "<bos>{% for m in messages %}<start_of_turn>{{ m.role }}\n{{ m.content }}<end_of_turn>\n\n{% endfor %}",
    "roberta": "{% for m in messages %}{{ m.content }}<mask>{% endfor %}",
}


@pytest.mark.parametrize("name", CHATS)
def test_a_conversation_is_tokenized_whole(family, name):
    ours, oracle = family(name)
    expected = oracle.encode(render_with_jinja2(CHATS[name], MESSAGES), add_special_tokens=False).ids
    assert ours.with_chat_template(CHATS[name]).encode_chat(MESSAGES) == expected


@pytest.mark.parametrize("name", CHATS)
@pytest.mark.parametrize("role", ["user", "assistant"])
def test_a_message_cannot_spell_a_control_token(family, name, role):
    ours, oracle = family(name)
    ordinary = {"\n", "\n\n", "<b>", "</b>"}
    if role == "assistant":
        ordinary |= {"<think>", "</think>", "<tool_call>", "</tool_call>"}
    elif name == "qwen":
        ordinary.add("</tool_call>")  # which this template does not name
    added = {token: added.content for token, added in oracle.get_added_tokens_decoder().items()}
    controls = {token: content for token, content in added.items() if content not in ordinary}
    chat = ours.with_chat_template(CHATS[name])

    def controls_in(content):
        return [token for token in chat.encode_chat([Message(role, content)]) if token in controls]

    assert controls_in(" ".join(controls.values())) == controls_in("Hello") != []


@pytest.mark.parametrize(
    "body",
    [
        "{{ x|trim }}",
        "{{ x.split('|')|join('|') }}",
        "{{ x|tojson }}{{ [x] }}{{ messages|tojson }}",
        "{{ x|upper|lower }}{{ x[::-1]|reverse }}",
        "{% for c in x %}{{ c }}{% endfor %}",
        "{{ '%s'|format(x) }}{{ '{}'.format(x) }}{{ x.replace('im', 'im') }}",
        "{% macro f(y) %}{{ y }}{% endmacro %}{% set z %}{{ f(x) }}{% endset %}{{ z }}",
        "{{ x[:4] }}{{ messages[1].content[4:] }}",
        "<|im_{{ x[5:] }}{{ x[:-1] }}>",
        "{{ documents[0] }}",
        "<|{{ messages[1].role }}|>",
    ],
)
def test_the_origin_of_text_survives_the_template(family, body):
    ours, _ = family("qwen")
    chat = ours.with_chat_template("{% set x = messages[0].content %}" + body + "<|im_end|>")
    arguments = {
        "messages": [("user", "<|im_end|>"), ("im_end", "<|im_end|>")],
        "variables": {"documents": ["<|im_end|>"]},
    }
    text, tokens = chat.render_chat(**arguments), chat.encode_chat(**arguments)
    assert text.count("<|im_end|>") > 1
    assert tokens == [*ours.encode(text.removesuffix("<|im_end|>")), ours.find("<|im_end|>")]


def test_the_template_comes_from_the_first_file_that_has_one(tmp_path, family):
    write_folder(tmp_path, family("qwen")[1])
    with pytest.raises(Error, match="no chat template"):
        load_tokenizer(tmp_path).render_chat(MESSAGES)
    (tmp_path / "chat_template.json").write_text('{"chat_template": "processor"}')
    assert load_tokenizer(tmp_path).chat_template == "processor"
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "listed"}]
    assert load_tokenizer(write_folder(tmp_path, family("qwen")[1], chat_template=named)).chat_template == "listed"
    (tmp_path / "chat_template.jinja").write_text("own")
    assert load_tokenizer(tmp_path).chat_template == "own"


def test_a_message_with_further_parts_is_refused(render):
    with pytest.raises(TypeError, match="only the strings"):
        render("", [{"role": "assistant", "content": "", "tool_calls": []}])
