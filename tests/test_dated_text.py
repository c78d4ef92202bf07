from recipes.dated_text import select_dated_sentences


def test_select_dated_sentences_keeps_only_sentences_with_months():
    speech = "We met on\nMarch 4. We march on. May God help us. It ended in May. The Mayor agreed."
    assert select_dated_sentences(speech) == "We met on March 4. It ended in May."
