"""Words from which needles get their labels, and stories their casts."""


def _words(text: str) -> tuple[str, ...]:
    return tuple(text.split())


COLOURS = _words(
    """amber azure beige black blue brass bronze brown copper coral cream crimson emerald golden green grey indigo
    ivory jade lilac maroon navy ochre olive orange pearl pink purple red ruby rusty scarlet silver slate tan teal
    violet white yellow dusty faded glossy marble mossy pale plain polished shiny smooth spotted striped wooden"""
)
THINGS = _words(
    """anchor anvil apron axe backpack badge banana banjo barrel basket battery bead beaker bell belt biscuit blanket
    bolt bonnet bottle bowl bracelet brick broom brush bucket bugle button cabbage cactus cake camera candle cane
    carrot cheese cherry chisel clarinet clock coconut comb compass cookie cork crayon cucumber cup cushion dagger
    dice doll drum envelope eraser feather fiddle flag flask flute fork funnel glove goblet grape guitar hammer
    handbag harmonica harp hatchet helmet hook jacket jar jug kettle kite knife ladder ladle lamp lantern laptop
    lemon lettuce locket magnet mallet mango map mask medal melon mirror mitten mop muffin mug napkin necklace
    notebook onion paddle pan peach pear pebble pencil pepper pillow pineapple pipe plate plum potato pretzel pumpkin
    puppet purse puzzle racket radio radish rake ribbon rope ruler saddle sandal sandwich saucer scarf shovel sieve
    slipper sock spade spanner sponge spoon stapler stool suitcase sweater teapot telescope thimble ticket tomato
    torch towel tray trumpet turnip umbrella vase violin wallet walnut whistle wrench"""
)
NAMES = _words(
    """Aaron Abigail Adam Adrian Agnes Alan Albert Alice Amanda Amelia Amy Andrea Angela Anita Anthony Arthur Audrey
    Barbara Beatrice Benjamin Bernard Betty Brenda Brian Bruce Caleb Camilla Carl Carmen Carol Cecilia Chloe Claire
    Clara Colin Connor Craig Cynthia Daisy Darren Deborah Dennis Derek Diana Dominic Donald Doris Douglas Duncan Dylan
    Edgar Edith Elaine Eleanor Elena Elliot Emily Emma Eric Esther Ethan Eugene Evelyn Felix Fiona Florence Gabriel
    Gareth Gary Gavin Gerald Gloria Gordon Graham Gregory Hannah Harold Harriet Hazel Heather Hector Helen Howard Hugo
    Ian Ingrid Irene Isaac Isabel Jacob Janet Jason Jasper Jeffrey Jennifer Jeremy Jessica Joanna Joel Jonathan Joyce
    Judith Julian Justin Karen Keith Kenneth Kevin Kyle Laura Lawrence Leo Leonard Liam Linda Lisa Logan Lucas Lucy
    Luke Lydia Malcolm Marcus Margaret Martha Matthew Maurice Megan Melissa Miriam Monica Nancy Naomi Natalie Nathan
    Neil Nicole Nigel Nina Noah Nora Norman Oliver Olivia Oscar Owen Pamela Patricia Paula Penelope Philip Phoebe
    Priya Quentin Rachel Ralph Raymond Rebecca Rita Roger Roland Ronald Rosa Roy Rupert Ruth Ryan Sally Samuel Sarah
    Scott Sean Sharon Sheila Simon Sophie Stanley Stella Stuart Susan Sylvia Teresa Theodore Timothy Toby Tracy Trevor
    Tyler Ursula Valerie Vanessa Vera Victor Vincent Vivian Walter Warren Wayne Wendy Xavier Yvonne Zachary Zoe"""
)
