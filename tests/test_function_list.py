from function_list import MARK, PAGE, groups, listing


def test_the_page_lists_the_registry():
    listed = PAGE.read_text().partition(MARK)[2]
    assert listed == listing(), "Run: python tests/function_list.py"


def test_there_are_at_least_170_functions():
    assert sum(len(names) for title, names in groups().items() if title[0].islower()) >= 170
