"""Thirty questions, with contexts that were written for these tests by a model."""

HARBOUR = (
    "The harbour of Kestrel Bay was dug in 1871 to shelter the herring fleet. Its breakwater is 640 metres "
    "long and is made of granite from the quarry at High Tor. The first harbour master, a retired whaler, "
    "charged each boat two pence a night. A storm in 1907 carried away the wooden pier, and the town rebuilt "
    "it in iron within three years. Today the harbour is used mostly by ferries, which leave for the islands "
    "every forty minutes in summer. The old ice house beside the slipway has become a museum of rope making. "
)
BEES = (
    "A colony of honey bees has one queen, a few hundred drones and up to sixty thousand workers. The "
    "workers make wax in glands under the abdomen and shape it into six-sided cells. A forager that has "
    "found flowers tells the others where they are by dancing on the comb. In winter the bees crowd into a "
    "ball and keep warm by shivering their flight muscles. Beekeepers calm a hive with smoke before they "
    "open it, and they take the honey in late August. The worst pest of the hive is the varroa mite. "
)
RAILWAY = (
    "The mountain railway climbs from the lake to the observatory in fifty-five minutes. Because the slope "
    "is too steep for smooth wheels, each engine grips a toothed rail that lies between the other two. The "
    "line passes through eleven tunnels, of which the longest is called the Chimney. It was electrified in "
    "1938, with power from a dam in the next valley. The carriages are painted red so that they can be seen "
    "against the snow. Dogs travel free, but a bicycle costs six francs. The line closes every November. "
)
BAKERY = (
    "The bakery on Mill Lane lights its oven at three in the morning. Its rye loaf is raised with a "
    "sourdough that has been kept alive since 1962. "
    "The flour comes by barge from a windmill twelve miles upstream. "
    "On Fridays the bakers plait a sweet bread with saffron, which is usually sold out by nine. Whatever is "
    "left at closing time goes to the night shelter. The shop has no telephone, so orders are written in a "
    "green book that hangs by the door. Apprentices serve for four years before they may score a loaf. "
)
TELESCOPE = (
    "The telescope's main mirror is 3.6 metres wide and weighs eleven tonnes. It is coated with aluminium, "
    "which is stripped and renewed every second spring. To keep the air in the dome still, the floor is "
    "chilled during the day. The instrument is best known for finding a comet with two tails. Astronomers "
    "apply for time twice a year, and about one proposal in five is accepted. The data are sent down the "
    "mountain through a fibre that follows the old mule track. Visitors are let in on Saturdays only. "
)
CAFE = (
    "Le café « L'Été » opened in Besançon in 1924. Its owner, a pâtissière from Orléans, was famous for her "
    "crème brûlée. A naïve façade, painted by her fiancé, shows the Rhône at dusk. A coffee costs 2,50 €."
)
JOURNEY = (
    "The orchestra flew from São Paulo to Zürich, took a train to Kraków and ended its tour in Reykjavík. "
    "It played Dvořák in Poland and Bartók in Iceland. The lost cello 🎻 turned up in 東京, at the airport."
)
DECOMPOSED = (
    "The re\u0301sume\u0301 was sent to Montre\u0301al in April, and the reply came from Que\u0301bec."
)
FOUR = HARBOUR + BEES + RAILWAY + BAKERY
ALL = "\n\n".join([TELESCOPE, BAKERY, CAFE, RAILWAY, BEES, JOURNEY, HARBOUR])

# A question, its context, and the pipeline's parameters.
QUESTIONS = [
    ("How many apples?", "Joe got 5 apples", {}),
    ("When was the harbour dug?", HARBOUR, {}),
    ("What is the breakwater made of?", HARBOUR, {"top_k": 3}),
    ("How often do the ferries leave?", HARBOUR, {"max_answer_len": 2}),
    ("How do bees keep warm?", BEES, {}),
    ("What is the worst pest?", BEES, {"align_to_words": False, "top_k": 2}),
    ("Who won the election?", BEES, {"handle_impossible_answer": True}),
    ("Why are the carriages red?", RAILWAY, {}),
    ("What does a bicycle cost?", RAILWAY, {"handle_impossible_answer": True, "top_k": 2}),
    ("Where are orders written?", BAKERY, {}),
    ("How wide is the mirror?", TELESCOPE, {}),
    ("  what is the mirror coated with  ", TELESCOPE.replace(". ", ".\r\n\t"), {}),
    ("Where did the café open?", CAFE, {}),
    ("What was the pâtissière famous for?", CAFE, {}),
    ("Who painted the façade?", CAFE, {"top_k": 2}),
    ("What does a coffee cost?", CAFE, {}),
    ("Where did the tour end?", JOURNEY, {}),
    ("Which composer was played in Poland?", JOURNEY, {}),
    ("Where did the cello turn up?", JOURNEY, {}),
    ("Where did the reply come from?", DECOMPOSED, {}),
    ("What is the longest tunnel called?", RAILWAY, {"max_seq_len": 64, "doc_stride": 16}),
    ("What became of the ice house?", HARBOUR, {"max_seq_len": 48}),
    ("When do beekeepers take the honey?", BEES, {"max_seq_len": 64, "doc_stride": 0}),
    ("How long do apprentices serve?", FOUR, {}),
    ("When was the railway electrified?", FOUR, {"top_k": 4}),
    ("What did the storm carry away?", FOUR, {"doc_stride": 32}),
    ("Where does the flour come from?", FOUR, {"max_answer_len": 30}),
    ("Where did the orchestra fly from?", ALL, {}),
    ("What has the old ice house become?", ALL, {}),
    ("Where was the owner of the café from?", ALL, {"handle_impossible_answer": True}),
]
