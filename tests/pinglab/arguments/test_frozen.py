from pinglab import Recipe


def test_replace_marks_only_the_original_and_changed_fields_as_set():
    assert Recipe().replace().model_fields_set == set()
    original = Recipe(epochs=3)
    assert original.replace(seed=1).model_fields_set == {"epochs", "seed"}
    assert original.model_copy(update={"seed": 1}).model_fields_set == {"epochs", "seed"}
    assert original.model_fields_set == {"epochs"}
