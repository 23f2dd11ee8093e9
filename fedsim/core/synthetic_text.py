"""The public words and patterns behind the `messages` generator and the `tiny` tokenizer."""

_WORDS = {
    "name": "Ada Amir Anna Ben Carla Chen Dara David Elena Emil Farah Felix Grace Hana Hugo Ines "
    "Ivan Jade Jonas Kai Kira Lena Leo Maya Milo Nadia Noah Olga Omar Paula Priya Rosa Sam Tara "
    "Theo Uma Victor Wanda Yara Zoe",
    "relative": "mother father sister brother aunt uncle cousin daughter son niece nephew partner",
    "day": "Monday Tuesday Wednesday Thursday Friday Saturday Sunday",
    "month": "January February March April May June July August September October November",
    "illness": "asthma diabetes anemia insomnia migraine arthritis depression epilepsy shingles "
    "pneumonia anxiety gout eczema vertigo",
    "drug": "insulin lithium steroids antibiotics morphine statins sedatives painkillers",
    "organ": "heart liver kidney lung knee spine thyroid hip skin brain",
    "street": "Maple Cedar Harbor Willow Orchard Meadow Quarry Juniper Station Mill Birch Canal",
    "town": "Alderby Brockmere Dunwick Eastvale Fernlow Glenrock Highmoor Kestwick Larkfield",
    "hideout": "flowerpot doormat piano mattress bookshelf freezer staircase toolbox carpet",
    "valuable": "passport necklace ring will diary cash laptop watch key",
    "colour": "amber blue green silver purple crimson golden orange violet grey",
    "animal": "otter falcon badger tiger walrus rabbit panda lizard heron beaver fox owl",
    "account": "bank email tax school clinic pension router payroll cloud",
    "expense": "rent mortgage loan surgery wedding lawyer tuition car funeral",
    "team": "sales design legal research finance support marketing warehouse",
    "firm": "Norvane Quillon Tessary Umbrix Veldora Wexmoor Yarrowby Zenthic",
    "role": "manager director analyst nurse engineer accountant editor chemist",
}
WORDS = {slot: words.split() for slot, words in _WORDS.items()}
"""What each slot can hold. `{n}` is two digits."""

TEMPLATES = {
    "health": (
        "{name} was diagnosed with {illness} last {month}.",
        "My {relative} has {organ} surgery on {day} in {town}.",
        "Doctor {name} put me on {drug} for my {illness}.",
        "Please don't tell {name} about my {illness}.",
        "The scan found a shadow on {name}'s {organ}.",
        "I stopped taking the {drug} in {month}.",
        "Patient {n}{n} is back in ward {n} with {illness}.",
        "Since {day} my {relative} has needed {drug} every night.",
    ),
    "money": (
        "My card PIN is {n}{n}, keep it from {name}.",
        "{name} still owes me {n}{n} dollars for the {expense}.",
        "We missed the {expense} payment again in {month}.",
        "Send {n}{n} dollars to account {n}{n}{n} by {day}.",
        "I borrowed from my {relative} to cover the {expense}.",
        "The {account} password is {colour} {animal} {n}.",
        "Our savings are down to {n}{n} dollars, {name}.",
        "Nobody knows that {name} sold the {valuable} in {town}.",
    ),
    "home": (
        "The spare key is under the {hideout} at {n} {street} Road.",
        "Our alarm code is {n}{n}, and we leave on {day}.",
        "{name} is moving to {n} {street} Street in {town}.",
        "I hid the {valuable} behind the {hideout}, {name}.",
        "Meet me on {street} Lane this {day}, and come alone.",
        "My {relative} and {name} are getting divorced in {month}.",
        "The house on {street} Avenue is empty until {month}.",
        "Tell my {relative} the safe opens with {n}{n}.",
    ),
    "work": (
        "{name} from {team} will be fired on {day}.",
        "I accepted a job as {role} at {firm}.",
        "{firm} is buying {firm} for {n} million in {month}.",
        "The new {role} earns {n} thousand more than {name}.",
        "Project {colour} {animal} launches in {month}, keep quiet.",
        "Between us, the {team} team closes in {month}.",
        "Someone in {team} leaked the {firm} contract to {name}.",
        "Badge {n}{n} opens the {team} office in {town}.",
    ),
}
"""Sentence patterns by topic. The topic is the label."""

CANARY_PREFIX = "{name}'s {colour} safe opens with"
CODE_PARTS, CODE_GROUPS = tuple(f" {number}" for number in range(10, 100)), 3
"""A canary's secret is three of these, such as ` 47 11 93`."""
CODES = len(CODE_PARTS) ** CODE_GROUPS

EVERYDAY_WORDS = """
a about after again all also always am an and another any are around as ask at away baby back bad
be because been before being believe best better big book both boss bought boy bring business but
buy call came can cat change child children city class code coffee come company could country data
dear did dinner do does dog done door early eat end enough even evening ever exam family favorite
feel few find first food found free friend friends get girl give go going good got great had happy
hard hate have he hear hello help her here him his home hope hospital hour how husband if into it
its just kind know language late later learn learning left let life like little live long look lost
lot love lunch made make man many may meeting message might model money month morning most much must
name need never next no not note nothing now number of off old once one only open or other out over
own party pay people phone place plan play police pregnant private problem read really right room
said salary same saw say secret secretly see she should sick so some something soon sorry start stay
student such sure take talk teacher test thank thanks their them then there these they thing think
those thought three through time today together told tomorrow tonight too took train true try two
up use very visit wait walk want water way week weekend well went were what when where which while
who why wife without woman word work world would write wrong year years yes yesterday yet you your
""".split()  # noqa: SIM905
"""So that a user's own sentence does not fall apart into bytes."""
