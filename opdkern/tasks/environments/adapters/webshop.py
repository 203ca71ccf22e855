"""WebShop, through the `WebAgentTextEnv` of the user's checkout."""

from __future__ import annotations

import random
import re
import sys
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from ..protocol import Environment, Observation
from ..registry import check_range
from ..skills import builtin_notes

KEYWORDS = {
    "apparel": ("shirt", "dress", "jacket", "pants", "sweater", "hoodie", "jeans", "shorts", "skirt", "sleeve"),
    "footwear": ("shoe", "boot", "sneaker", "sandal", "slipper", "loafer", "heels", "clog"),
    "home_decor": ("curtain", "pillow", "lamp", "wall art", "candle", "area rug", "sofa", "chair", "decor", "mirror"),
    "electronics": ("headphone", "speaker", "charger", "cable", "camera", "bluetooth", "laptop", "tablet", "battery"),
    "accessories": ("wallet", "backpack", "handbag", "necklace", "bracelet", "earring", "scarf", "belt", "watch"),
    "beauty_health": ("shampoo", "lotion", "serum", "makeup", "perfume", "skin care", "vitamin", "tooth", "lipstick"),
}
MAX_MESSAGE_CHARS = 13_000
_ACTION = re.compile(r"(search|click)\[(.*\S.*)\]", re.DOTALL)


class WebShop(Environment):
    role = "You are buying one product in an online shop, to match a customer's request."
    max_turns = 15
    fallback_chars = 20
    notes = builtin_notes("webshop")
    worked_examples = (
        "Task: Find a steel kettle with color: red.\nSearch\nActions: search[your keywords]\n"
        "<think>I start with the product's name.</think><action>search[steel kettle]</action>",
        "Task: Find a steel kettle with color: red.\ncolor [SEP] red [SEP] grey [SEP] Steel Kettle [SEP] Buy Now\n"
        "Actions: click[buy now] | click[red] | click[grey]\n"
        "<think>This one fits. I choose its colour before buying.</think><action>click[red]</action>",
    )

    def __init__(
        self, checkout: str, num_products: int | None = None, human_goals: bool = False, eval_goals: int = 500
    ) -> None:
        if num_products not in (None, 100, 1000, 100_000):
            raise ValueError(f"num_products must be 100, 1000, 100000 or null, got {num_products}")
        shop = _open_shop(checkout, num_products, human_goals)
        check_range("eval_goals", eval_goals, 0, len(shop.server.goals) - 1)
        self.eval_goals = eval_goals
        # The server names a session after its goal; without a prefix, siblings would share one basket.
        self.shop = type(shop)(observation_mode="text", server=shop.server, session_prefix=f"{id(self)}_")

    def tasks(self, split: str) -> list[str]:
        goals = [str(goal) for goal in range(len(self.shop.server.goals))]
        return goals[: self.eval_goals] if split == "eval" else goals[self.eval_goals :]

    def reset(self, task: str) -> Observation:
        self.shop.server.user_sessions.pop(self.shop.session, None)
        page, _ = self.shop.reset(session=int(task))
        self.goal = self.shop.server.goals[int(task)]["instruction_text"]
        return self._observe(page)

    def step(self, action: str) -> Observation:
        # A query that starts with <r>, <a>, <c> or <q> is a debugging command: random, crashing or a short cut.
        page, score, done, _ = self.shop.step(re.sub(r"<([racq])>", r"\1", action))
        return Observation("Purchased.", done=True, score=score) if done else self._observe(page)

    def _observe(self, page: str) -> Observation:
        available = self.shop.get_available_actions()
        actions = ["search[your keywords]"] if available["has_search_bar"] else []
        actions += [f"click[{name}]" for name in available["clickables"] if name != "search"]
        return Observation(page.split(f"{self.goal.strip()} [SEP] ", 1)[-1], actions)  # the goal heads every page

    def category(self, task: str) -> str:
        return self.shop.server.goals[int(task)]["category"]

    def topics(self, category: str, message: str) -> Sequence[str]:
        return keyword_topics(message)

    def message(self, past: Sequence[tuple[str, str]], now: Observation) -> str:
        message = super().message(past, now)
        return message if len(message) <= MAX_MESSAGE_CHARS else super().message([], now)

    def actions_agree(self, teacher_action: str, student_action: str) -> bool:
        return same_kind_of_action(teacher_action, student_action)


def keyword_topics(message: str) -> list[str]:
    text = message.lower()
    return [topic for topic, keywords in KEYWORDS.items() if any(keyword in text for keyword in keywords)]


def same_kind_of_action(first: str, second: str) -> bool:
    """Two searches, or two clicks on the same thing."""
    a, b = _ACTION.fullmatch(first), _ACTION.fullmatch(second)
    return bool(a and b and a[1] == b[1] and (a[1] == "search" or a[2].strip() == b[2].strip()))


@lru_cache(maxsize=1)
def _open_shop(checkout: str, num_products: int | None, human_goals: bool) -> Any:
    """The catalogue, index and goals, loaded once for all of a worker's episodes."""
    root = Path(checkout).expanduser().resolve()
    if not (root / "web_agent_site").is_dir():
        raise ValueError(f"checkout must be a clone of princeton-nlp/WebShop, but {root} has no web_agent_site")
    sys.path.insert(0, str(root))
    from web_agent_site.envs import WebAgentTextEnv

    random.seed(0)  # WebShop draws prices and price limits as it loads; every worker must draw the same
    return WebAgentTextEnv(observation_mode="text", num_products=num_products, human_goals=human_goals)
