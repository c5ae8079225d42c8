"""Rules on matrices and their operations, through the Triton back end."""

import symopt as so
from tests.matrices import test_operations as operations
from tests.matrices import test_rules as rules


def test_slices(triton):
    operations.test_slices_of_a_batch_have_gradients(lambda graph: so.Runtime(graph, **triton))


def test_random_numbers(triton, thorough, tmp_path):
    thorough()
    operations.test_random_numbers_are_alike_on_every_back_end_and_resume(
        lambda graph: so.Runtime(graph, **triton), tmp_path
    )


def test_rules(triton, thorough):
    thorough()
    rules.test_muon_on_every_back_end(triton)
    rules.test_shampoo_on_every_back_end(triton)
    rules.test_soap_on_every_back_end(triton)
