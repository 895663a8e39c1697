//! Integer `+`, `-` and `*` that fail on overflow, where DataFusion's wrap around; and `||` with a limit.

use std::any::Any;

use datafusion::arrow::compute::kernels::concat_elements::concat_elements_dyn;
use datafusion::arrow::compute::kernels::numeric;
use datafusion::arrow::datatypes::DataType;
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::logical_expr::{
    BinaryExpr, ColumnarValue, Expr, ExprSchemable, LogicalPlan, Operator, ScalarFunctionArgs, ScalarUDF,
    ScalarUDFImpl, Signature, Volatility, lit,
};
use datafusion::optimizer::AnalyzerRule;

use super::growth::check_joining;
use super::harmonise::rewrite_expressions;

#[derive(Debug)]
pub struct CheckedArithmetic;

impl AnalyzerRule for CheckedArithmetic {
    fn name(&self) -> &str {
        "checked_arithmetic"
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        rewrite_expressions(plan, &check)
    }
}

fn check(expr: Expr, schema: &DFSchema) -> Expr {
    let integer_type = |expr: &Expr| expr.get_type(schema).ok().filter(DataType::is_integer);
    let call = |operator, left, right| {
        ScalarUDF::new_from_impl(Checked { operator, signature: Signature::any(2, Volatility::Immutable) })
            .call(vec![left, right])
    };
    match expr {
        Expr::BinaryExpr(BinaryExpr {
            left,
            op: op @ (Operator::Plus | Operator::Minus | Operator::Multiply),
            right,
        }) if integer_type(&left).is_some() && integer_type(&left) == integer_type(&right) => call(op, *left, *right),
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::StringConcat, right })
            if left.get_type(schema).ok() == right.get_type(schema).ok() =>
        {
            call(Operator::StringConcat, *left, *right)
        }
        Expr::Negative(operand) => match integer_type(&operand).and_then(|kind| ScalarValue::new_zero(&kind).ok()) {
            Some(zero) => call(Operator::Minus, lit(zero), *operand),
            None => Expr::Negative(operand),
        },
        other => other,
    }
}

/// The expression as an operator and its operands, whether it is checked or not.
pub fn as_operator(expr: &Expr) -> Option<BinaryExpr> {
    match expr {
        Expr::BinaryExpr(binary) => Some(binary.clone()),
        Expr::ScalarFunction(call) => {
            let checked = (call.func.inner().as_ref() as &dyn Any).downcast_ref::<Checked>()?;
            Some(BinaryExpr::new(Box::new(call.args[0].clone()), checked.operator, Box::new(call.args[1].clone())))
        }
        _ => None,
    }
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Checked {
    operator: Operator,
    signature: Signature,
}

impl ScalarUDFImpl for Checked {
    fn name(&self) -> &str {
        match self.operator {
            Operator::Plus => "checked_add",
            Operator::Minus => "checked_subtract",
            Operator::StringConcat => "checked_join",
            _ => "checked_multiply",
        }
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, operands: &[DataType]) -> Result<DataType> {
        Ok(operands[0].clone())
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        if self.operator == Operator::StringConcat {
            check_joining("||", &call)?;
        }
        let (left, right) = (call.args[0].to_array(call.number_rows)?, call.args[1].to_array(call.number_rows)?);
        Ok(ColumnarValue::Array(match self.operator {
            Operator::Plus => numeric::add(&left, &right)?,
            Operator::Minus => numeric::sub(&left, &right)?,
            Operator::StringConcat => concat_elements_dyn(&left, &right)?,
            _ => numeric::mul(&left, &right)?,
        }))
    }
}
