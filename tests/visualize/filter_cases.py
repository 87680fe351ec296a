"""What each query matches. The terminal and the report are both held to this table."""

from tests import stored
from text_env import Call


def run_in(folder):
    episodes = [
        stored.episode(0.6294, 1, error="exception", result="Tool error: The plan must be JSON", tool="plan"),
        stored.episode(0.5, 2, "max_length", result="JSON is what the\nplan must be.", tool="Submit_PO"),
        stored.episode(1339.004, 3, result='{"tool": "it\'s Ærø"} error:404', tool="Submit_PO"),
        stored.episode(1e-4, 4, "max_turns", "malformed", "Use the tool: submit_po"),
        stored.episode(0, 5),
        stored.episode(-2, 6, result="Far down.\n" * 200 + "A needle."),
    ]
    episodes[4].turns[0].calls.append(Call("add", "", "", "timeout"))
    episodes[4].unscored = "No judge."
    stored.add_step(run := stored.empty(folder), 1, episodes)
    return run


MATCHES = {
    "Tool error: The plan must be JSON": [1],
    "tool:submit_po": [2, 3],
    "tool: submit_po": [2, 3, 4],  # The last shows these words.
    "tool:submit": [],
    "error: timeout": [5],
    "error: time": [5],
    'tool:"submit_po", end: max': [2],
    'reward<1, "plan must", tool: plan,': [1],
    "reward!=0.5": [1, 3, 4, 6],
    "error:any": [1, 4, 5],
    "error:exc tool:plan": [1],
    "END:max": [2, 4],
    "malformed": [4],
    "max_length": [2],
    "ended: max_turns": [4],
    "unscored": [5],
    "reward=0.629": [1],
    "reward == 0.63": [1],
    "reward=0.6": [],
    "reward<=0.629": [2, 4, 6],
    "reward<0.5": [4, 6],
    "reward>0": [1, 2, 3, 4],
    "reward=0": [],
    "reward=0.000": [4],
    "reward=1339.00": [3],
    "reward=1.34e+03": [3],
    "reward>=-2. reward<.1": [4, 6],
    "json plan": [1, 2],
    '"plan must be json"': [1],
    "“the plan  must”": [1, 2],
    "'the↵ plan' end:max": [2],
    '{"tool": "it\'s ærø"}': [3],
    "it's": [3],
    '"error:404"': [3],
    "add🦜json": [2],  # It goes on from the model's segment into the tool's.
    '"rule two"': [],  # It is in the folded lines.
    "judge because": [1, 2, 3, 4, 5, 6],
    '"" .*': [],
    "": [1, 2, 3, 4, 5, 6],
}
ERRORS = {
    "reward<x": "reward< must be followed by a number",
    "reward=": "reward= must be followed by a number",
    "reward>0x10": "must be followed by a number",
    "reward<0,5": "must be followed by a number",
    "reward<nan": "must be followed by a number",
    "error:404": "error: must be followed by one of: any, malformed",
    "end:max_turn_limit": "end: must be followed by one of: answer",
    '"the plan': "quotation mark that is not closed",
}
