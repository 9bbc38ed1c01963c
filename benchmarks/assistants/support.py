"""A support assistant's conversations, with a system prompt, several turns and tool calls. A model wrote the templates.

Each intent has wordings to train on, and other wordings to test on.
"""

import random
from typing import NamedTuple

SYSTEM_PROMPT = "You are Pip, the support assistant of Trailhead, a shop for outdoor gear. Be brief."
SIGN_OFF = " Happy trails! - Pip"
PRODUCTS = ["tent", "backpack", "thermos", "jacket", "stove", "headlamp", "sleeping bag", "kayak"]


def describe_tool(name, description):
    parameters = {"type": "object", "properties": {"order": {"type": "integer"}}, "required": ["order"]}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


TOOLS = [describe_tool("track_order", "Find a parcel."), describe_tool("cancel_order", "Cancel an order.")]


class Intent(NamedTuple):
    """What a customer wants. With a `tool_result`, the tool of the intent's name is called before the `answer`."""

    answer: str
    trained: list[str]
    reworded: list[str]
    tool_result: str | None = None


INTENTS = {
    "track_order": Intent(
        "It is on its way, and arrives in two days.",
        ["Where is order {order}?", "Can you track order {order}?", "Has my order {order} shipped?"],
        [
            "I'm still waiting for the parcel with number {order}.",
            "Any news on {order}? It hasn't turned up.",
            "When does purchase {order} get here?",
            "status of {order} please",
        ],
        "in transit",
    ),
    "cancel_order": Intent(
        "That order is cancelled, and you will be refunded.",
        ["Please cancel order {order}.", "I want to cancel my order {order}.", "Can you cancel order {order}?"],
        [
            "I changed my mind about {order}, so don't send it.",
            "Stop purchase {order} for me.",
            "Call off the parcel with number {order}.",
            "scrap {order} please",
        ],
        "cancelled",
    ),
    "warranty": Intent(
        "All gear has a two-year warranty. Send us a photo and we will replace it.",
        ["My {product} is broken.", "Is my {product} under warranty?", "The {product} I bought stopped working."],
        [
            "The {product} I got is cracked.",
            "After one trip, my {product} fell apart.",
            "What guarantee comes with a {product}?",
            "there's a defect in this {product}",
        ],
    ),
    "returns": Intent(
        "You can return unused gear within 45 days for a full refund.",
        ["Can I return my {product}?", "What is your return policy?", "How do I send back a {product}?"],
        [
            "I don't like the {product} and want my money back.",
            "This {product} is the wrong size. Will you take it back?",
            "How long do I have to give the {product} back?",
            "refund for an unused {product}?",
        ],
    ),
    "shipping": Intent(
        "Shipping costs $6, and is free on orders above $80.",
        ["How much is shipping?", "What does it cost to ship a {product}?", "Do you offer free shipping?"],
        [
            "What will I pay for delivery of a {product}?",
            "Is postage included in the price of the {product}?",
            "Are there any fees to get a {product} mailed to me?",
            "delivery charge for a {product}?",
        ],
    ),
    "hours": Intent(
        "Our shop is open from 9 to 6, Monday to Saturday.",
        ["What are your opening hours?", "When is the shop open?", "Are you open on Sunday?"],
        [
            "How late can I drop by to see a {product}?",
            "What time do you close? I need a {product}.",
            "Could I come in at eight in the morning for a {product}?",
            "store times for picking up a {product}?",
        ],
    ),
    "discounts": Intent(
        "Join the Summit Club to get 15% off every purchase.",
        ["Do you have any discounts?", "Is there a coupon for the {product}?", "Can I get a discount on a {product}?"],
        [
            "The {product} is pricey. Any way to pay less?",
            "Are there deals on a {product} at the moment?",
            "Do loyal customers get a {product} cheaper?",
            "promo code for a {product}?",
        ],
    ),
}


def make_turns(name, wording, rng):
    """Make a customer's turn, and all that the assistant does in response."""
    intent = INTENTS[name]
    order = rng.randrange(10_000, 99_999)
    turns = [{"role": "user", "content": wording.format(order=order, product=rng.choice(PRODUCTS))}]
    if intent.tool_result:
        call = {"type": "function", "function": {"name": name, "arguments": {"order": order}}}
        turns.append({"role": "assistant", "content": "", "tool_calls": [call]})
        turns.append({"role": "tool", "content": intent.tool_result})
    turns.append({"role": "assistant", "content": intent.answer + SIGN_OFF})
    return turns


def make_conversations(n_conversations, seed=0):
    """Make conversations of two or three requests, in the trained wordings."""
    rng = random.Random(seed)
    conversations = []
    for _ in range(n_conversations):
        messages = [{"role": "system", "content": SYSTEM_PROMPT}]
        for name in rng.sample(list(INTENTS), rng.choice([2, 2, 3])):
            messages += make_turns(name, rng.choice(INTENTS[name].trained), rng)
        conversations.append({"messages": messages, "tools": TOOLS})
    return conversations


def make_tests(*, reworded, repeats, seed=1):
    """Make conversations that end with the right response to a first request."""
    rng = random.Random(seed)
    tests = []
    for name, intent in INTENTS.items():
        for wording in (intent.reworded if reworded else intent.trained) * repeats:
            request, response, *_ = make_turns(name, wording, rng)
            tests.append(
                {"messages": [{"role": "system", "content": SYSTEM_PROMPT}, request, response], "tools": TOOLS}
            )
    return tests
