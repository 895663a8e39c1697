//! Limits on what can make huge values from small ones. The memory pool never sees such values.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef};
use datafusion::arrow::datatypes::{DataType, FieldRef};
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{ScalarValue, exec_err, plan_err};
use datafusion::error::Result;
use datafusion::logical_expr::{
    ColumnarValue, Expr, LogicalPlan, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature,
};

use crate::summary::values;

/// What one call may make of one batch.
const MAX_RESULT_BYTES: f64 = (16 << 20) as f64;
const MAX_REPEATED_BYTES: usize = 4 << 10;
const MULTIPLYING: [&str; 11] = [
    "array_repeat",
    "array_resize",
    "array_to_string",
    "generate_series",
    "levenshtein",
    "lpad",
    "range",
    "regexp_replace",
    "repeat",
    "replace",
    "rpad",
];
const JOINING: [&str; 9] = [
    "array_append",
    "array_concat",
    "array_prepend",
    "concat",
    "concat_ws",
    "encode",
    "make_array",
    "named_struct",
    "struct",
];

/// Refuses a call whose arguments, side by side, are too large.
pub(super) fn check_joining(name: &str, call: &ScalarFunctionArgs) -> Result<()> {
    let bytes = |argument: &ColumnarValue| match argument {
        ColumnarValue::Array(values) => Ok(values.to_data().get_slice_memory_size()?),
        ColumnarValue::Scalar(value) => Ok(heap_bytes(value) * call.number_rows.max(1)),
    };
    check(name, call.args.iter().map(bytes).sum::<Result<usize>>()? as f64)
}

fn heap_bytes(value: &ScalarValue) -> usize {
    value.size() - size_of::<ScalarValue>()
}

fn check(name: &str, bytes: f64) -> Result<()> {
    if bytes > MAX_RESULT_BYTES {
        exec_err!("{name} was given values that are too large; its limit is 16 MiB for a batch of rows")
    } else {
        Ok(())
    }
}

/// Refuses a large constant that would be copied for each row.
pub(super) fn check_constants(plan: &LogicalPlan) -> Result<()> {
    let check = |expr: &Expr| match expr {
        Expr::Literal(value, _) if heap_bytes(value) > MAX_REPEATED_BYTES => {
            plan_err!(
                "a constant among the columns of a query over a table may have at most {MAX_REPEATED_BYTES} bytes"
            )
        }
        _ => Ok(TreeNodeRecursion::Continue),
    };
    let checked = plan.apply_with_subqueries(|plan| match (plan, &plan.inputs()[..]) {
        (LogicalPlan::Filter(_), _) | (_, [] | [LogicalPlan::EmptyRelation(_)]) => Ok(TreeNodeRecursion::Continue),
        _ => plan.apply_expressions(|expr| expr.apply(check)),
    });
    checked.map(drop)
}

/// `function`, refusing to make what would not fit in memory.
pub fn limited(function: Arc<ScalarUDF>) -> Arc<ScalarUDF> {
    if MULTIPLYING.iter().chain(&JOINING).any(|name| *name == function.name()) {
        Arc::new(ScalarUDF::new_from_impl(Limited(function)))
    } else {
        function
    }
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Limited(Arc<ScalarUDF>);

impl Limited {
    /// At most, and roughly.
    fn result_bytes(&self, call: &ScalarFunctionArgs) -> Result<f64> {
        let rows = call.number_rows.max(1);
        let arguments = call.args.iter().map(|argument| argument.to_array(rows)).collect::<Result<Vec<_>>>()?;
        let sizes = |values: &ArrayRef| -> Result<Vec<f64>> {
            let average = values.to_data().get_slice_memory_size()? as f64 / rows as f64;
            let texts = values::bytes(values).ok().filter(|_| values.data_type().is_string());
            Ok(texts.map_or(vec![average; rows], |texts| texts.iter().map(|text| text.len() as f64).collect()))
        };
        // Times and intervals count in nanoseconds.
        let numbers = |values: &ArrayRef| -> Result<Vec<f64>> {
            let number = |row| {
                Ok(match ScalarValue::try_from_array(values, row)? {
                    ScalarValue::IntervalMonthDayNano(Some(step)) => {
                        (f64::from(step.months) * 28.0 + f64::from(step.days)) * 864e11 + step.nanoseconds as f64
                    }
                    ScalarValue::Date32(days) => f64::from(days.unwrap_or(0)) * 864e11,
                    ScalarValue::Int64(number) | ScalarValue::TimestampNanosecond(number, _) => {
                        number.unwrap_or(0) as f64
                    }
                    _ => 0.0,
                })
            };
            (0..rows).map(number).collect()
        };
        let products = |a: Vec<f64>, b: Vec<f64>| a.iter().zip(b).map(|(a, b)| (a * b).max(0.0)).sum::<f64>();
        Ok(match (self.name(), &arguments[..]) {
            ("repeat" | "array_repeat", [value, count]) => products(sizes(value)?, numbers(count)?),
            ("lpad" | "rpad", [_, length, ..]) => products(vec![4.0; rows], numbers(length)?),
            ("array_resize", [_, length, filling @ ..]) => {
                products(filling.first().map_or(Ok(vec![16.0; rows]), sizes)?, numbers(length)?)
            }
            ("replace" | "regexp_replace", [text, _, replacement, ..]) => products(sizes(text)?, sizes(replacement)?),
            // It takes time and not memory, and cannot be interrupted.
            ("levenshtein", [a, b]) => products(sizes(a)?, sizes(b)?) / 32.0,
            ("array_to_string", [list, separator, ..]) => products(sizes(list)?, sizes(separator)?) / 4.0,
            (_, [end]) => products(vec![8.0; rows], numbers(end)?),
            (_, [start, end, step @ ..]) => {
                let (starts, steps) = (numbers(start)?, step.first().map_or(Ok(vec![1.0; rows]), numbers)?);
                let spans = numbers(end)?.into_iter().zip(starts).map(|(end, start)| end - start).collect();
                products(spans, steps.iter().map(|step| if *step == 0.0 { 0.0 } else { 8.0 / step }).collect())
            }
            _ => 0.0,
        })
    }
}

impl ScalarUDFImpl for Limited {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn aliases(&self) -> &[String] {
        self.0.aliases()
    }

    fn signature(&self) -> &Signature {
        self.0.signature()
    }

    fn coerce_types(&self, given: &[DataType]) -> Result<Vec<DataType>> {
        self.0.coerce_types(given)
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        self.0.return_type(arguments)
    }

    fn return_field_from_args(&self, arguments: ReturnFieldArgs) -> Result<FieldRef> {
        self.0.return_field_from_args(arguments)
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        check_joining(self.name(), &call)?;
        if MULTIPLYING.contains(&self.name()) {
            check(self.name(), self.result_bytes(&call)?)?;
        }
        self.0.invoke_with_args(call)
    }
}
