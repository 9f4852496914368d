import forerun

GRAPH = """
node { name: "dummy" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } } }
node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } }
       attr { key: "shape" value { shape { dim { size: 7 } } } } }
node { name: "y" op: "Relu" input: "x" attr { key: "T" value { type: DT_FLOAT } } }
"""


def test_an_input_that_nothing_reads_needs_no_shape(write):
    prediction = forerun.predict(write("frozen.pbtxt", GRAPH), "l4")
    assert (prediction.flops, prediction.inaccurate) == (7, False)
